#pragma once

#include <functional>
#include <optional>

#include "engine/context.h"

namespace trestle {

struct StoredWeight;

/// State that outlives a run and is shared between plans: a weight, a moment, a counter.
/// It lives on one engine. The first plan that uses it picks its layout, and the first run allocates it.
class Variable : public std::enable_shared_from_this<Variable> {
 public:
  /// Fills row-major host memory with the first values.
  using Initializer = std::function<void(std::byte* values)>;

  /// It lives at the current site. With no initializer it starts as zeros. Create it with make_shared.
  Variable(std::string name, const TensorType& type, Initializer initializer = {});

  const std::string name;
  const TensorType type;
  const std::shared_ptr<const Site> site;
  Context& context;

  /// Its value at the start of a run. The same node is returned for as long as a graph holds it.
  Tensor tensor();

  /// Row-major host values, in queue order with the runs on `stream`.
  void read(Stream& stream, std::byte* values);
  void write(Stream& stream, const std::byte* values);
  /// Writes zeros. Before its first run, that takes no memory.
  void clear(Stream& stream);

  /// For a new variable that is never written: its row-major values, which a host reads where they lie.
  void borrow(std::shared_ptr<const std::byte> values);
  const std::shared_ptr<const std::byte>& borrowed() const { return borrowed_; }
  /// Null unless plans read it from a file's form; see engine/stored.h.
  const std::shared_ptr<const StoredWeight>& stored() const { return stored_; }
  /// Before its first use. The initializer must give the same values.
  void setStored(std::shared_ptr<const StoredWeight> stored, Initializer initializer);

  // For the planner and the executor.
  std::optional<Dims> strides;
  int64_t alignment = bufferAlignment;
  /// Grows with every change, so that what was derived from the value can tell that it is stale.
  uint64_t version = 1;
  /// The narrower copies that plans keep while they only read it, by how each is made.
  std::map<std::string, std::weak_ptr<Variable>> copies;
  std::byte* address(Stream& stream);

 private:
  bool isRowMajor() const;
  /// Room in `staged_`.
  std::byte* stage();

  Initializer initializer_;
  Memory memory_;
  /// Row-major host values that wait for the first run, by which time the layout is settled.
  Memory staged_;
  std::shared_ptr<const std::byte> borrowed_;
  std::shared_ptr<const StoredWeight> stored_;
  std::weak_ptr<const Node> node_;
};

}  // namespace trestle
