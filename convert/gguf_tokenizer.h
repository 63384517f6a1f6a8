// The `tokenizer` keys of a GGUF file.
#pragma once

#include "data/profile.h"
#include "formats/gguf.h"

namespace trestle {

/// For a model with this many tokens. The profile has no tokenizer if the file has none.
FieldProfile readTokenizer(const GgufFile& file, int64_t tokens);
/// Throws InputError if GGUF has no name for the way that the tokenizer splits text.
void writeTokenizer(GgufWriter& file, FieldProfile profile, int64_t tokens);

}  // namespace trestle
