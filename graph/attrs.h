#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "graph/dims.h"

namespace trestle {

struct Expr;
struct Subgraph;

/// An op's settings, by name.
class Attrs {
 public:
  using Value =
      std::variant<int64_t, double, Dims, std::shared_ptr<const Expr>, std::shared_ptr<const Subgraph>>;
  using Entry = std::pair<std::string, Value>;

  Attrs() = default;
  Attrs(std::initializer_list<Entry> entries) : entries_(entries) {}

  bool has(std::string_view name) const;
  /// These throw if the attribute is missing or of another type.
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  const Dims& dims(std::string_view name) const;
  const Expr& expr(std::string_view name) const;
  const Subgraph& subgraph(std::string_view name) const;

  /// A copy with one attribute added or replaced.
  Attrs with(std::string_view name, Value value) const;
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  template <class T>
  const T& get(std::string_view name) const;

  std::vector<Entry> entries_;
};

/// Complete and exact, so it can serve as a key.
std::string toString(const Attrs& attrs);

}  // namespace trestle
