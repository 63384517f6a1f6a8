// A bounded cache, as a list with the most recently used entry first.
#pragma once

#include <algorithm>
#include <list>

namespace trestle {

/// Moves the entry that matches to the front. If there is none it returns false, and the caller adds one
/// there. Room is made first, since the oldest and the new one may not both fit in memory.
template <class Entry, class Matches>
bool bringToFront(std::list<Entry>& entries, size_t most, const Matches& matches) {
  if (const auto found = std::ranges::find_if(entries, matches); found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
    return true;
  }
  while (entries.size() >= most) entries.pop_back();
  return false;
}

}  // namespace trestle
