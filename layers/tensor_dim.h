#pragma once

#include <array>
#include <cstddef>
#include <iosfwd>
#include <string>

#include "graph/dims.h"

namespace trestle {

/// A B:C:H:W shape of floats, as nntrainer's calls take and give it.
class TensorDim {
 public:
  static constexpr size_t MAXDIM = 4;

  TensorDim() = default;
  /// Axes that are left out on the left are 1.
  TensorDim(std::initializer_list<size_t> sizes);
  TensorDim(size_t b, size_t c, size_t h, size_t w) : sizes_{b, c, h, w} {}
  TensorDim(size_t c, size_t h, size_t w) : sizes_{1, c, h, w} {}
  /// "3:32:32", or with the batch in front.
  TensorDim(const std::string& text);  // NOLINT(*-explicit-*)
  static TensorDim of(const Dims& shape);

  size_t batch() const { return sizes_[0]; }
  size_t channel() const { return sizes_[1]; }
  size_t height() const { return sizes_[2]; }
  size_t width() const { return sizes_[3]; }
  void batch(size_t size) { sizes_[0] = size; }
  void channel(size_t size) { sizes_[1] = size; }
  void height(size_t size) { sizes_[2] = size; }
  void width(size_t size) { sizes_[3] = size; }

  size_t& operator[](size_t axis) { return sizes_.at(axis); }
  size_t operator[](size_t axis) const { return sizes_.at(axis); }
  size_t getTensorDim(size_t axis) const { return sizes_.at(axis); }
  void setTensorDim(size_t axis, size_t size) { sizes_.at(axis) = size; }
  const size_t* getDim() const { return sizes_.data(); }
  static unsigned int getNumDim() { return MAXDIM; }

  /// The values in one sample, and in all.
  size_t getFeatureLen() const { return channel() * height() * width(); }
  size_t getDataLen() const { return batch() * getFeatureLen(); }
  Dims dims() const;

  bool operator==(const TensorDim&) const = default;

 private:
  std::array<size_t, MAXDIM> sizes_{};
};

std::ostream& operator<<(std::ostream& out, const TensorDim& shape);

}  // namespace trestle
