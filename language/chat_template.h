// Conversations in the form that an imported model was trained on.
#pragma once

#include "data/profile.h"
#include "language/language_model.h"

namespace trestle {

/// The tokens that the format's Jinja template gives, up to where the assistant's next answer starts. The
/// text of a special token in a message stays text.
///
/// The template is recognised, not run. Throws InputError unless it is that of SmolLM2, Qwen 2 or 2.5, or
/// Llama 3, 3.1 or 3.2.
Tokens applyChatTemplate(const TextFormat& format, std::vector<Message> messages, const Tokenizer& tokenizer);

/// Some files do not mark the tokens that frame a turn or end a text as special, so typed text would give
/// them.
Tokenizer withControlsSpecial(const Tokenizer& tokenizer, const TextFormat& format);

}  // namespace trestle
