// Compares Python objects with a record of them, which cache/snapshot.py writes.
//
// Only functions of Python's stable ABI are called, through a table, so one build serves every
// release. The caller holds the interpreter's lock. Each record comes after the one that leads to
// its object, so no address is followed before it has been seen to be still in use.
#pragma once

#include <cstdint>

namespace ragged::snapshot {

using Object = void*;

// In the order of `_FUNCTIONS` in snapshot.py.
struct Python {
  Object (*type_of)(Object);
  void (*release)(Object);
  void (*clear_error)();
  intptr_t (*dict_size)(Object);
  int (*dict_next)(Object, intptr_t* place, Object* key, Object* value);
  Object (*dict_get)(Object, Object key);
  Object (*dict_of)(Object, void*);
  Object (*attribute)(Object, Object name);
  Object (*iterate)(Object);
  Object (*next)(Object);
  intptr_t has_versions;  // whether a dict has a number that each change makes new

  // For a new reference, of which only the address is wanted.
  bool is(Object found, Object expected) const {
    found ? release(found) : clear_error();
    return found == expected;
  }
};

enum Kind : intptr_t { kType, kDict, kEntries, kEntry, kItems, kAttribute };

struct Record {
  Kind kind;
  Object object, first, second;  // for kEntries and kItems: a type and a count
  // From when a dict was last compared: its version, or else where its entries lay, to fetch them.
  const char* seen;
};

inline bool has_entries(const Python& python, Object dict, intptr_t count,
                        const Object*& expected) {
  if (python.dict_size(dict) != count) return false;
  Object key, value;
  for (intptr_t place = 0; count-- > 0; expected += 2) {
    if (!python.dict_next(dict, &place, &key, &value)) return false;
    if (key != expected[0] || value != expected[1]) return false;
  }
  return true;
}

inline bool has_items(const Python& python, Object items, intptr_t count, const Object*& expected) {
  const Object iterator = python.iterate(items);
  if (!iterator) return python.clear_error(), false;
  while (count > 0 && python.is(python.next(iterator), *expected++)) --count;
  const bool is_same = count == 0 && python.is(python.next(iterator), nullptr);
  python.release(iterator);
  return is_same;
}

// In CPython, a dict ends with its version, a pointer to its entries, and one to any other values.
inline const char* seen_of(const Python& python, Object dict) {
  const auto* words = static_cast<const char* const*>(dict);
  return python.has_versions ? words[3] : words[5] ? words[5] : words[4];
}

inline bool holds(const Python& python, Record& record, const Object*& contents) {
  const auto [kind, object, first, second, seen] = record;
  if (kind == kDict) return python.is(python.dict_of(object, nullptr), first);
  if (kind == kEntry) return python.dict_get(object, first) == second;
  if (kind == kAttribute) return python.is(python.attribute(object, first), second);
  if (!python.is(python.type_of(object), first)) return false;
  const auto count = reinterpret_cast<intptr_t>(second);
  if (kind == kEntries) {
    const char* now = seen_of(python, object);
    if (python.has_versions && seen && now == seen) return contents += 2 * count, true;
    return has_entries(python, object, count, contents) && (record.seen = now, true);
  }
  return kind == kType || has_items(python, object, count, contents);
}

inline bool holds(const Python& python, Record* records, intptr_t count, const Object* contents) {
  constexpr intptr_t kAhead = 24;  // a forward pass has emptied the caches
  for (intptr_t at = 0; at < count; ++at) {
    const Record& later = records[at + kAhead < count ? at + kAhead : at];
    __builtin_prefetch(later.object);
    if (later.seen && later.second && !python.has_versions) {
      const intptr_t bytes = 32 + 16 * reinterpret_cast<intptr_t>(later.second);
      for (intptr_t i = 0; i < bytes && i < 256; i += 64) __builtin_prefetch(later.seen + i);
    }
    if (!holds(python, records[at], contents)) return false;
  }
  return true;
}

}  // namespace ragged::snapshot
