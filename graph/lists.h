// Cutting and joining lists of operands.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace trestle {

/// From `first` up to, but not including, `last`; by default to the end.
template <class T>
std::vector<T> part(const std::vector<T>& all, size_t first, size_t last = SIZE_MAX) {
  return {all.data() + first, all.data() + std::min(last, all.size())};
}

template <class T>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

}  // namespace trestle
