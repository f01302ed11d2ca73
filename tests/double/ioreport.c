// libIOReport and the little of CoreFoundation that goes with it. Misuse aborts, as it would crash on a Mac.
#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum Kind { String, Channel, Array, Channels, MutableChannels, Subscription, Sample };
enum { kMostChannels = 32, kUtf8 = 0x08000100 };

typedef struct {
  enum Kind kind;
  char text[64];
} Text;

typedef struct {
  enum Kind kind;
  Text group, name, unit;
  int64_t value;
} Item;

typedef struct {
  enum Kind kind;
  long count;
  Item items[kMostChannels];
} List;

typedef struct {
  enum Kind kind;
  List list;
} Table;

static List counters = {.kind = Array};
static int living;
static char failing[64];

static void* create(const char* function, enum Kind kind, size_t size) {
  if (strcmp(function, failing) == 0) return NULL;
  enum Kind* object = calloc(1, size);
  *object = kind;
  ++living;
  return object;
}

static Table* create_table(const char* function, enum Kind kind) {
  Table* table = create(function, kind, sizeof(Table));
  if (table) table->list = counters;
  return table;
}

static Text text(const char* characters) {
  Text string = {.kind = String};
  snprintf(string.text, sizeof string.text, "%s", characters);
  return string;
}

int double_living(void) { return living; }

void double_fail(const char* function) { snprintf(failing, sizeof failing, "%s", function); }

void double_reset(void) {
  counters.count = 0;
  failing[0] = 0;
}

void double_set(int index, const char* group, const char* name, const char* unit, int64_t value) {
  assert(index <= counters.count && index < kMostChannels);
  counters.items[index] = (Item){Channel, text(group), text(name), text(unit), value};
  if (index == counters.count) ++counters.count;
}

void CFRelease(void* object) {
  assert(object);
  free(object);
  --living;
}

Text* CFStringCreateWithCString(void* allocator, const char* characters, uint32_t encoding) {
  assert(!allocator && encoding == kUtf8);
  Text* string = create(__func__, String, sizeof(Text));
  if (string) *string = text(characters);
  return string;
}

bool CFStringGetCString(Text* string, char* buffer, long size, uint32_t encoding) {
  assert(string->kind == String && encoding == kUtf8);
  return snprintf(buffer, size, "%s", string->text) < size;
}

Table* CFDictionaryCreateMutableCopy(void* allocator, long capacity, Table* source) {
  assert(!allocator && capacity >= 0 && source->kind == Channels);
  return create_table(__func__, MutableChannels);
}

List* CFDictionaryGetValue(Table* table, Text* key) {
  assert(table->kind == Sample && key->kind == String);
  return strcmp(key->text, "IOReportChannels") == 0 && strcmp(__func__, failing) != 0 ? &table->list : NULL;
}

long CFArrayGetCount(List* list) {
  assert(list->kind == Array);
  return list->count;
}

Item* CFArrayGetValueAtIndex(List* list, long index) {
  assert(index >= 0 && index < list->count);
  return &list->items[index];
}

Table* IOReportCopyChannelsInGroup(Text* group, Text* subgroup, uint64_t a, uint64_t b, uint64_t c) {
  assert(strcmp(group->text, "Energy Model") == 0 && !subgroup && !a && !b && !c);
  return create_table(__func__, Channels);
}

void* IOReportCreateSubscription(void* a, Table* channels, Table** subscribed, uint64_t b, void* c) {
  assert(!a && channels->kind == MutableChannels && !b && !c);
  *subscribed = create_table(__func__, MutableChannels);
  return create(__func__, Subscription, sizeof(enum Kind));
}

Table* IOReportCreateSamples(enum Kind* subscription, Table* channels, void* a) {
  assert(*subscription == Subscription && channels->kind == MutableChannels && !a);
  return create_table(__func__, Sample);
}

Table* IOReportCreateSamplesDelta(Table* earlier, Table* later, void* a) {
  assert(earlier->kind == Sample && later->kind == Sample && !a);
  Table* change = create_table(__func__, Sample);
  for (long index = 0; change && index < later->list.count; ++index)
    change->list.items[index].value = later->list.items[index].value - earlier->list.items[index].value;
  return change;
}

Text* IOReportChannelGetGroup(Item* item) { return &item->group; }
Text* IOReportChannelGetChannelName(Item* item) { return item->name.text[0] ? &item->name : NULL; }
Text* IOReportChannelGetUnitLabel(Item* item) { return &item->unit; }

int64_t IOReportSimpleGetIntegerValue(Item* item, int32_t index) {
  assert(item->kind == Channel && index == 0);
  return item->value;
}
