// AppleNeuralEngine.framework: its classes, their ownership rules, and what they do to the staging directory.
#import "service.h"

#define TABLE(...) [NSDictionary dictionaryWithObjectsAndKeys:__VA_ARGS__, nil]
#define NOTHING [NSDictionary dictionary]

static NSString* const kMemory = @"memory";
static NSString* const kFile = @"file";

static void Expect(id object, Class class) {
  if (![object isKindOfClass:class])
    [NSException raise:NSInvalidArgumentException format:@"%@ is not an instance of %@", object, class];
}

@interface _ANEDeviceInfo : NSObject
@end

@implementation _ANEDeviceInfo
+ (BOOL)hasANE {
  return [Ask(@"has_ane", NOTHING, NULL) boolValue];
}
+ (BOOL)isVirtualMachine {
  return [Ask(@"is_virtual", NOTHING, NULL) boolValue];
}
+ (unsigned)numANECores {
  return [Ask(@"cores", NOTHING, NULL) unsignedIntValue];
}
+ (NSString*)aneArchitectureType {
  return Ask(@"architecture", NOTHING, NULL);
}
@end

@interface _ANEIOSurfaceObject : NSObject {
 @public
  IOSurfaceRef surface;
}
@end

@implementation _ANEIOSurfaceObject
+ (id)objectWithIOSurface:(IOSurfaceRef)wrapped {
  if (!Ask(@"surface_object", NOTHING, NULL)) return nil;
  _ANEIOSurfaceObject* object = [[self new] autorelease];
  SurfaceRetain(wrapped);
  object->surface = wrapped;
  return object;
}

- (void)dealloc {
  CFRelease(surface);
  [super dealloc];
}
@end

@interface _ANERequest : NSObject {
  NSDictionary* parts;
}
- (NSDictionary*)state;
@end

@implementation _ANERequest
+ (id)requestWithInputs:(NSArray*)inputs
           inputIndices:(NSArray*)inputIndices
                outputs:(NSArray*)outputs
          outputIndices:(NSArray*)outputIndices
          weightsBuffer:(id)weights
              perfStats:(id)statistics
         procedureIndex:(NSNumber*)procedure {
  Expect(procedure, [NSNumber class]);
  if (weights || statistics || !Ask(@"request", NOTHING, NULL)) return nil;
  _ANERequest* request = [[self new] autorelease];
  request->parts = [TABLE(inputs, @"inputs", inputIndices, @"input_indices", outputs, @"outputs",
                          outputIndices, @"output_indices", procedure, @"procedure") retain];
  return request;
}

- (NSDictionary*)state {
  NSMutableDictionary* state = [NSMutableDictionary dictionaryWithDictionary:parts];
  for (NSString *side in [NSArray arrayWithObjects:@"inputs", @"outputs", nil]) {
    NSMutableArray* surfaces = [NSMutableArray array];
    for (_ANEIOSurfaceObject* object in [parts objectForKey:side]) {
      Expect(object, [_ANEIOSurfaceObject class]);
      [surfaces addObject:SurfaceState(object->surface)];
    }
    [state setObject:surfaces forKey:side];
  }
  return state;
}

- (void)dealloc {
  [parts release];
  [super dealloc];
}
@end

// Releasing one does not unload it.
@interface _ANEModel : NSObject {
 @public
  NSString *route, *directory, *key;
  int handle;
}
@end

@implementation _ANEModel
+ (_ANEModel*)modelOnRoute:(NSString*)newRoute directory:(NSString*)newDirectory key:(NSString*)newKey {
  _ANEModel* model = [[self new] autorelease];
  model->route = newRoute;
  model->directory = [newDirectory copy];
  model->key = [newKey copy];
  return model;
}

+ (id)modelAtURL:(NSURL*)url key:(NSString*)newKey {
  Expect(url, [NSURL class]);
  Expect(newKey, [NSString class]);
  if (!Ask(@"model", TABLE(kFile, @"route"), NULL)) return nil;
  return [self modelOnRoute:kFile directory:[url path] key:newKey];
}

- (id)ask:(NSString*)call with:(NSDictionary*)more error:(NSError**)error {
  NSMutableDictionary* arguments = [NSMutableDictionary dictionaryWithDictionary:more];
  [arguments addEntriesFromDictionary:TABLE(route, @"route", directory, @"directory", key, @"key",
                                            [NSNumber numberWithInt:handle], @"handle")];
  return Ask(call, arguments, error);
}

- (id)ask:(NSString*)call qos:(unsigned)qos options:(NSDictionary*)options error:(NSError**)error {
  Expect(options, [NSDictionary class]);
  return [self ask:call with:TABLE([NSNumber numberWithInt:qos], @"qos", options, @"options") error:error];
}

- (BOOL)loadWithQoS:(unsigned)qos options:(NSDictionary*)options error:(NSError**)error {
  handle = [[self ask:@"load" qos:qos options:options error:error] intValue];
  return handle != 0;
}

- (BOOL)evaluate:(_ANERequest*)request
             qos:(unsigned)qos
         options:(NSDictionary*)options
           error:(NSError**)error {
  Expect(request, [_ANERequest class]);
  Expect(options, [NSDictionary class]);
  NSDictionary* arguments =
      TABLE([NSNumber numberWithInt:qos], @"qos", options, @"options", [request state], @"request");
  return [self ask:@"evaluate" with:arguments error:error] != nil;
}

- (NSDictionary*)modelAttributes {
  return [self ask:@"attributes" with:NOTHING error:NULL];
}

- (void)dealloc {
  [directory release];
  [key release];
  [super dealloc];
}
@end

@interface _ANEClient : NSObject
@end

@implementation _ANEClient
static _ANEClient* shared;

+ (void)initialize {
  shared = [_ANEClient new];
}

+ (id)sharedConnection {
  return Ask(@"connect", TABLE(kFile, @"route"), NULL) ? shared : nil;
}

- (BOOL)compileModel:(_ANEModel*)model
             options:(NSDictionary*)options
                 qos:(unsigned)qos
               error:(NSError**)error {
  return [model ask:@"compile" qos:qos options:options error:error] != nil;
}

- (BOOL)loadModel:(_ANEModel*)model options:(NSDictionary*)options qos:(unsigned)qos error:(NSError**)error {
  return [model loadWithQoS:qos options:options error:error];
}

- (BOOL)unloadModel:(_ANEModel*)model
            options:(NSDictionary*)options
                qos:(unsigned)qos
              error:(NSError**)error {
  return [model ask:@"unload" qos:qos options:options error:error] != nil;
}

- (BOOL)evaluateWithModel:(_ANEModel*)model
                  options:(NSDictionary*)options
                  request:(_ANERequest*)request
                      qos:(unsigned)qos
                    error:(NSError**)error {
  return [model evaluate:request qos:qos options:options error:error];
}

- (BOOL)compiledModelExistsFor:(_ANEModel*)model {
  return [[model ask:@"is_cached" with:NOTHING error:NULL] boolValue];
}

- (void)purgeCompiledModel:(_ANEModel*)model {
  [model ask:@"purge" with:NOTHING error:NULL];
}
@end

@interface _ANEInMemoryModelDescriptor : NSObject {
 @public
  NSData* text;
  NSDictionary* weights;
  NSString* identifier;
}
@end

@implementation _ANEInMemoryModelDescriptor
+ (id)modelWithMILText:(NSData*)newText weights:(NSDictionary*)newWeights optionsPlist:(NSData*)options {
  if (!newText || !newWeights || options) return nil;
  Expect(newText, [NSData class]);
  NSString* hash =
      Ask(@"descriptor", TABLE(kMemory, @"route", newText, @"text", newWeights, @"weights"), NULL);
  if (!hash) return nil;
  _ANEInMemoryModelDescriptor* descriptor = [[self new] autorelease];
  descriptor->text = [newText retain];
  descriptor->weights = [newWeights retain];
  descriptor->identifier = [hash copy];
  return descriptor;
}

- (void)dealloc {
  [text release];
  [weights release];
  [identifier release];
  [super dealloc];
}
@end

@interface _ANEInMemoryModel : NSObject {
  _ANEInMemoryModelDescriptor* descriptor;
  _ANEModel* inner;
}
@end

@implementation _ANEInMemoryModel
+ (id)inMemoryModelWithDescriptor:(_ANEInMemoryModelDescriptor*)source {
  Expect(source, [_ANEInMemoryModelDescriptor class]);
  if (!Ask(@"model", TABLE(kMemory, @"route"), NULL)) return nil;
  _ANEInMemoryModel* model = [[self new] autorelease];
  NSString* directory = [NSTemporaryDirectory() stringByAppendingPathComponent:source->identifier];
  model->descriptor = [source retain];
  model->inner = [[_ANEModel modelOnRoute:kMemory directory:directory key:source->identifier] retain];
  return model;
}

- (NSString*)hexStringIdentifier {
  return [inner ask:@"identifier" with:NOTHING error:NULL];
}
- (NSString*)localModelPath {
  return [inner ask:@"path" with:NOTHING error:NULL];
}
- (NSDictionary*)modelAttributes {
  return [inner modelAttributes];
}
- (BOOL)compiledModelExists {
  return [[inner ask:@"is_cached" with:NOTHING error:NULL] boolValue];
}
- (void)purgeCompiledModel {
  [inner ask:@"purge" with:NOTHING error:NULL];
}

// Happens once in a model's life. It writes neither model.mil nor the blobs, and each blob overwrites `data`.
- (void)saveModelFiles {
  if (!descriptor) return;
  NSString* directory = inner->directory;
  [descriptor->text writeToFile:[directory stringByAppendingPathComponent:@"net.plist"] atomically:NO];
  for (NSDictionary* entry in [descriptor->weights allValues])
    [[entry objectForKey:@"data"] writeToFile:[directory stringByAppendingPathComponent:@"data"]
                                   atomically:NO];
  DESTROY(descriptor);
}

- (BOOL)compileWithQoS:(unsigned)qos options:(NSDictionary*)options error:(NSError**)error {
  [self saveModelFiles];
  return [inner ask:@"compile" qos:qos options:options error:error] != nil;
}

- (BOOL)loadWithQoS:(unsigned)qos options:(NSDictionary*)options error:(NSError**)error {
  return [inner loadWithQoS:qos options:options error:error];
}

- (BOOL)evaluateWithQoS:(unsigned)qos
                options:(NSDictionary*)options
                request:(id)request
                  error:(NSError**)error {
  return [inner evaluate:request qos:qos options:options error:error];
}

- (BOOL)unloadWithQoS:(unsigned)qos error:(NSError**)error {
  BOOL unloaded = [inner ask:@"unload" qos:qos options:NOTHING error:error] != nil;
  [[NSFileManager defaultManager] removeItemAtPath:inner->directory error:NULL];
  return unloaded;
}

- (void)dealloc {
  [descriptor release];
  [inner release];
  [super dealloc];
}
@end
