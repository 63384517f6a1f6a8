#include "graph/attrs.h"

#include "graph/error.h"
#include "graph/expr.h"

namespace trestle {

bool Attrs::has(std::string_view name) const {
  return std::ranges::find(entries_, name, &Entry::first) != entries_.end();
}

template <class T>
const T& Attrs::get(std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  const T* value = found == entries_.end() ? nullptr : std::get_if<T>(&found->second);
  if (value == nullptr) throw InputError("the attribute '{}' is missing or of the wrong type", name);
  return *value;
}

int64_t Attrs::integer(std::string_view name) const { return get<int64_t>(name); }
double Attrs::real(std::string_view name) const { return get<double>(name); }
const Dims& Attrs::dims(std::string_view name) const { return get<Dims>(name); }
const Expr& Attrs::expr(std::string_view name) const { return *get<std::shared_ptr<const Expr>>(name); }
const Subgraph& Attrs::subgraph(std::string_view name) const {
  return *get<std::shared_ptr<const Subgraph>>(name);
}

Attrs Attrs::with(std::string_view name, Value value) const {
  Attrs changed = *this;
  std::erase_if(changed.entries_, [&](const Entry& entry) { return entry.first == name; });
  changed.entries_.emplace_back(name, std::move(value));
  return changed;
}

std::string toString(const Attrs& attrs) {
  const auto show = []<class T>(const T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      return fmt::format("{}", value);
    } else if constexpr (std::is_same_v<T, Dims>) {
      return toString(value);
    } else if constexpr (std::is_same_v<T, std::shared_ptr<const Expr>>) {
      return "{" + toString(*value) + "}";
    } else {
      return fmt::format("{}", static_cast<const void*>(value.get()));
    }
  };
  std::vector<std::string> parts;
  for (const auto& [name, value] : attrs.entries()) parts.push_back(name + "=" + std::visit(show, value));
  return join(parts, " ");
}

}  // namespace trestle
