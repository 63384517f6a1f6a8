#include "model/settings.h"

#include "graph/ops/weight_codes.h"

namespace trestle {

Kind<std::string> ModelSettings::weightTypeKind() {
  std::vector<std::string> names{"none"};
  for (const CodeFormat& format : codeFormats()) names.emplace_back(format.name);
  const Kind<std::string> type = kinds::oneOf(names);
  return {
      type.expected, [type](const Setting& setting) -> std::optional<std::string> {
        std::vector<std::string> parts = split(toLower(setting.value), '=');
        if (parts.empty() || parts.size() > 2 || parts[0].empty() || !type.parse({setting.key, parts.back()}))
          return std::nullopt;
        return join(parts, "=");
      }};
}

Kind<std::string> ModelSettings::groupKind() {
  return {"tensor, channel, or how many weights make a block",
          [](const Setting& setting) -> std::optional<std::string> {
            if (const auto length = kinds::integer(1).parse(setting)) return std::to_string(*length);
            const std::string word = toLower(setting.value);
            return word == "tensor" || word == "channel" ? std::optional(word) : std::nullopt;
          }};
}

DType ModelSettings::productType() const {
  if (precision.given() == nullptr) return *tensorType == "fp32-fp32" ? DType::f32 : DType::f16;
  if (*precision == "fp16") return DType::f16;
  return *precision == "bf16" || *precision == "fp8" ? DType::bf16 : DType::f32;
}

}  // namespace trestle
