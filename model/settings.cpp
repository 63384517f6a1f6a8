#include "model/settings.h"

namespace trestle {

DType ModelSettings::productType() const {
  if (precision.given() == nullptr) return *tensorType == "fp32-fp32" ? DType::f32 : DType::f16;
  if (*precision == "fp16") return DType::f16;
  return *precision == "bf16" || *precision == "fp8" ? DType::bf16 : DType::f32;
}

}  // namespace trestle
