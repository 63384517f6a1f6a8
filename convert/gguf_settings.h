// What a GGUF file says of its architecture. Reading throws InputError that names the key.
#pragma once

#include "convert/decoder_weights.h"
#include "formats/gguf.h"

namespace trestle {

/// The one tensor that is a setting, and no weight: Llama 3's rotary scaling.
inline constexpr const char* rotaryFactorsName = "rope_freqs.weight";

Naming ggufNaming(Decoder::Family family);

Decoder readDecoder(const GgufFile& file);

/// The nearest decoder that llama.cpp runs, with the same pairing.
Decoder nearestInGguf(Decoder decoder);
/// For one of those.
void writeDecoder(GgufWriter& file, const Decoder& decoder);

}  // namespace trestle
