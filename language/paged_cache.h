// The keys and values of the rows that a model has decoded so far.
#pragma once

#include "engine/program.h"
#include "layers/decoding.h"

namespace trestle {

struct PagedCache {
  int64_t pages;
  int64_t pageRows;
  /// Keys and then values, for each attention in the order of a trace, which makes them. Each is
  /// [pages * groups * pageRows, width].
  std::vector<std::shared_ptr<Variable>> variables;
  /// Of those on the host, f32 or f16. A device's are in the model's precision.
  DType hostType = DType::f32;
};

/// Attention reads the cache as it was and the new rows beside it, which then go in where they belong.
class PagedDecoding final : public Decoding {
 public:
  /// `pages` are as in a Past.
  PagedDecoding(PagedCache& cache, Program& program, Tensor pages, const Tensor& places, int64_t context)
      : Decoding(places, context), cache_(cache), program_(program), pages_(std::move(pages)) {}

  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Attending& how) override;

 private:
  std::shared_ptr<Variable> nextVariable(const Tensor& heads);

  PagedCache& cache_;
  Program& program_;
  Tensor pages_;
  size_t used_ = 0;
};

}  // namespace trestle
