// The JSON files of a Hugging Face folder. Reading throws InputError that names the field.
#pragma once

#include "convert/decoder.h"
#include "data/profile.h"

namespace trestle {

/// config.json. A field that `transformers` would follow and our layers cannot is refused.
Decoder decoderFromConfig(std::string_view text);
std::string toConfig(const Decoder& decoder, std::optional<int32_t> bos,
                     const std::vector<int32_t>& endTokens);

/// From config.json or generation_config.json.
std::vector<int32_t> endTokensIn(std::string_view text);
std::string toGenerationConfig(std::optional<int32_t> bos, const std::vector<int32_t>& endTokens);

/// tokenizer_config.json, which has the template and the texts of two tokens.
TextFormat formatFromTokenizerConfig(std::string_view text);
std::string toTokenizerConfig(const TextFormat& format);

/// model.safetensors.index.json: the file that has each tensor.
std::map<std::string, std::string> shardsInIndex(std::string_view text);

}  // namespace trestle
