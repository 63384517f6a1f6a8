#include "layers/padding.h"

namespace trestle {

Kind<Padding> Padding::kind() {
  return {"valid, same, or whole numbers as all or height,width or top,bottom,left,right",
          [](const Setting& setting) -> std::optional<Padding> {
            const std::string word = toLower(setting.value);
            if (word == "valid" || word == "same") return Padding{.same = word == "same"};
            const auto n =
                kinds::listOf(kinds::integer(0, INT32_MAX)).parse(setting).value_or(std::vector<int64_t>{});
            if (n.size() == 4) return Padding{false, {n[0], n[2]}, {n[1], n[3]}};
            if (n.size() == 1 || n.size() == 2) return Padding{false, {n[0], n.back()}, {n[0], n.back()}};
            return std::nullopt;
          }};
}

Window Padding::around(const Dims& image, Window window) const {
  window.padBefore = before;
  window.padAfter = after;
  for (int axis = 0; same && axis < 2; ++axis) {
    const int64_t size = image[2 + axis];
    const int64_t lastStart = (size - 1) / window.stride[axis] * window.stride[axis];
    const int64_t total = std::max<int64_t>(0, lastStart + window.extent(axis) - size);
    window.padBefore[axis] = total / 2;
    window.padAfter[axis] = total - (total / 2);
  }
  return window;
}

}  // namespace trestle
