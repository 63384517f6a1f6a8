// Writes the loads, arithmetic and stores of a nest's body at the points that one thread works on.
#pragma once

#include "contexts/codegen/nest.h"
#include "contexts/codegen/text.h"

namespace trestle::codegen {

/// For each axis, the name of the index at which a tile starts; empty for 0.
using Corner = std::vector<std::string>;

struct Point {
  const Corner& corner;
  /// Within the tile.
  Dims delta;
};

/// The code must define `idx` and `sidx`, the unsigned and signed types of indices, and `in0`..., `out0`...
class Values {
 public:
  Values(const Nest& nest, const Dims& tile, Code& code) : nest_(nest), tile_(tile), code_(code) {}

  /// The name of an instruction's value. That of a reduction is its accumulator.
  std::string at(int instruction, const Point& point);
  std::string accumulator(int instruction, const Dims& delta) const;
  /// Stores an output's part of the tile, if `condition` holds or is empty.
  /// With a `row`, only the vectors that end at that place along the tile's first axis.
  void store(int output, const Corner& corner, const std::string& condition, int64_t row = -1);
  /// The points of the tile; only its first along the reduced axes unless `whole`.
  std::vector<Dims> deltas(bool whole) const;

  /// Only for CUDA, from Ampere on: stores convert 16-bit floats two at a time.
  bool inPairs = false;
  /// Inputs whose part of a tile with two axes is already at hand, as `held<input>[row][column]`.
  std::vector<int> held;

 private:
  /// An axis along which `width` elements of an operand move as one.
  struct Vector {
    int axis = 0;
    int64_t width = 1;
  };
  /// An index, split so that the points of a tile differ only in the constant.
  struct Sum {
    std::string variable;
    int64_t constant = 0;
  };

  std::string evaluate(int instruction, const Point& point, std::vector<std::string>& known);
  Sum sum(const Dims& weights, const Point& point);
  Vector vectorOf(const Access& access) const;
  /// The vector that starts at the point, as an lvalue. Adds the conditions under which it exists.
  std::string locate(const Access& access, const std::string& pointer, const Point& point,
                     std::vector<std::string>& conditions);
  std::string load(int input, const Point& point);

  const Nest& nest_;
  const Dims& tile_;
  Code& code_;
};

}  // namespace trestle::codegen
