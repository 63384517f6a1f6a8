// From documents to the rows of tokens that a language model trains on.
#pragma once

#include <iosfwd>

#include "data/tokenizer.h"
#include "formats/text_file.h"

namespace trestle {

/// Set in a stored id if predicting that token carries no loss.
constexpr TokenId noLoss = 1 << 30;

/// Appends the document, after a BOS token if the tokenizer has one. Each turn of a conversation is
/// "<|im_start|>ROLE\nCONTENT<|im_end|>\n", with loss only on the assistant's content and its end.
void appendDocument(const Document& document, const Tokenizer& tokenizer, Tokenizer::Encoder& encoder,
                    std::vector<TokenId>& tokens);

/// What a model was trained to go on from with the assistant's next content.
std::vector<TokenId> conversationPrompt(std::vector<Message> messages, const Tokenizer& tokenizer);

struct Packed {
  int64_t documents = 0;
  /// Conversations that did not fit in a row.
  int64_t cutConversations = 0;
};

/// Writes the documents' tokens to `out`, on all cores and in bounded memory. Each document is followed by a
/// BOS token, which is its last label and the start of the next.
///
/// With no `rowLength` that is one stream. Otherwise each row is `rowLength` + 1 tokens, of which the first
/// are its inputs and the last its labels; it starts with BOS, and holds the documents that fit it best. A
/// longer one goes on in other rows, after a BOS token of its own.
Packed packDocuments(const std::vector<std::unique_ptr<TextFile>>& files, const Tokenizer& tokenizer,
                     std::optional<int64_t> rowLength, std::ostream& out);

}  // namespace trestle
