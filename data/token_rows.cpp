#include "data/token_rows.h"

#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <thread>

namespace trestle {
namespace {

using Tokens = std::vector<TokenId>;

void writeTokens(std::ostream& out, std::span<const TokenId> tokens) {
  writeBytes(out, std::as_bytes(tokens));
}

/// If it is `open`, the last message is only begun.
void appendConversation(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                        Tokenizer::Encoder& encoder, Tokens& tokens, bool open = false) {
  const std::optional<TokenId> start = tokenizer.find(turnStartToken);
  const std::optional<TokenId> end = tokenizer.find(turnEndToken);
  if (!start || !end) {
    throw InputError(
        "a conversation needs {} and {} among the tokenizer's added tokens; bytes have them if the model has "
        "{} ids",
        turnStartToken, turnEndToken, Tokenizer::bytes().size());
  }
  size_t settled = tokens.size();
  const auto exclude = [&] {
    for (; settled < tokens.size(); ++settled) tokens[settled] |= noLoss;
  };
  for (const auto& [role, content] : messages) {
    static const std::vector<std::string> roles{"system", "user", "assistant", "tool"};
    if (std::ranges::count(roles, role) == 0)
      throw InputError("there is no role '{}'; {}", role, suggest(role, roles));
    tokens.push_back(*start);
    // The assistant's content is encoded apart from its heading, since that is where a prompt ends.
    const bool learnt = role == "assistant";
    encoder.append(role + '\n' + (learnt ? "" : content), tokens);
    exclude();
    if (learnt) encoder.append(content, tokens);
    if (open && &role == &messages.back().role) break;
    tokens.push_back(*end);
    if (learnt) settled = tokens.size();
    encoder.append("\n", tokens);
  }
  exclude();
}

/// Best-fit decreasing, over a few million tokens at a time.
class BestFit {
 public:
  BestFit(int64_t length, TokenId bos, std::ostream& out)
      : length_(length), filler_(bos | noLoss), out_(out) {}

  /// More of the open document. Returns whether it had to be cut.
  bool add(std::span<const TokenId> tokens) {
    bool cut = false;
    for (const TokenId token : tokens) {
      if (std::ssize(open_) > length_) {
        writeTokens(out_, open_);
        // The last label is the first input that follows, so each token is seen once and predicted once.
        open_ = {filler_, open_.back() | noLoss};
        cut = true;
      }
      open_.push_back(token);
    }
    return cut;
  }

  /// The document must end with its closing BOS token.
  void close() {
    waitingTokens_ += std::ssize(open_);
    waiting_.push_back(std::exchange(open_, {}));
    if (waitingTokens_ > std::max<int64_t>(1 << 22, 256 * length_)) flush();
  }

  void flush() {
    std::ranges::stable_sort(waiting_, std::greater(), &Tokens::size);
    std::vector<Tokens> rows;
    std::multimap<int64_t, size_t> byRoom;
    for (const Tokens& piece : waiting_) {
      // The BOS token that closes one piece is also the first of the next.
      const auto best = byRoom.lower_bound(std::ssize(piece) - 1);
      const size_t row = best == byRoom.end() ? rows.size() : byRoom.extract(best).mapped();
      if (row == rows.size()) rows.push_back({filler_});
      rows[row].insert(rows[row].end(), piece.begin() + 1, piece.end());
      byRoom.emplace(length_ + 1 - std::ssize(rows[row]), row);
    }
    for (Tokens& row : rows) {
      row.resize(length_ + 1, filler_);
      writeTokens(out_, row);
    }
    waiting_.clear();
    waitingTokens_ = 0;
  }

 private:
  int64_t length_;
  TokenId filler_;
  std::ostream& out_;
  Tokens open_;
  std::vector<Tokens> waiting_;
  int64_t waitingTokens_ = 0;
};

struct Part {
  Tokens tokens;
  bool continues;
  bool isConversation;
};

std::vector<Part> encodeBlock(const TextFile& file, std::string_view block, const Tokenizer& tokenizer,
                              Tokenizer::Encoder& encoder) {
  std::vector<Part> parts;
  file.read(block, [&](const Document& document) {
    const bool isConversation = !document.messages.empty();
    if (isConversation && std::ranges::count(document.messages, "assistant", &Message::role) == 0)
      throw InputError("no message has the role 'assistant', so there is nothing to learn");
    parts.push_back({{}, document.continues, isConversation});
    appendDocument(document, tokenizer, encoder, parts.back().tokens);
  });
  return parts;
}

/// Visits the parts in the order of the files, while other threads encode the blocks ahead.
void encodeFiles(const std::vector<std::unique_ptr<TextFile>>& files, const Tokenizer& tokenizer,
                 const std::function<void(const Part&)>& visit) {
  std::vector<Tokenizer::Encoder> encoders;
  while (encoders.size() < std::clamp(std::thread::hardware_concurrency(), 1U, 16U))
    encoders.emplace_back(tokenizer);
  std::deque<std::future<std::vector<Part>>> running;
  const auto takeOldest = [&] {
    std::vector<Part> parts = running.front().get();
    running.pop_front();
    return parts;
  };
  size_t started = 0;
  for (const std::unique_ptr<TextFile>& file : files) {
    for (const std::string_view block : file->blocks()) {
      const std::vector<Part> done = running.size() == encoders.size() ? takeOldest() : std::vector<Part>{};
      running.push_back(std::async(std::launch::async, encodeBlock, std::cref(*file), block,
                                   std::cref(tokenizer), std::ref(encoders[started++ % encoders.size()])));
      std::ranges::for_each(done, visit);
    }
  }
  while (!running.empty()) std::ranges::for_each(takeOldest(), visit);
}

}  // namespace

void appendDocument(const Document& document, const Tokenizer& tokenizer, Tokenizer::Encoder& encoder,
                    Tokens& tokens) {
  if (const std::optional<TokenId> bos = tokenizer.bos(); bos && !document.continues) tokens.push_back(*bos);
  if (document.messages.empty()) {
    encoder.append(document.text, tokens);
  } else {
    appendConversation(document.messages, tokenizer, encoder, tokens);
  }
}

Tokens conversationPrompt(std::vector<Message> messages, const Tokenizer& tokenizer) {
  Tokenizer::Encoder encoder(tokenizer);
  Tokens tokens;
  appendDocument({}, tokenizer, encoder, tokens);
  messages.push_back({"assistant", ""});
  appendConversation(messages, tokenizer, encoder, tokens, true);
  for (TokenId& token : tokens) token &= ~noLoss;
  return tokens;
}

Packed packDocuments(const std::vector<std::unique_ptr<TextFile>>& files, const Tokenizer& tokenizer,
                     std::optional<int64_t> rowLength, std::ostream& out) {
  const std::optional<TokenId> bos = tokenizer.bos();
  std::optional<BestFit> rows;
  if (rowLength) rows.emplace(*rowLength, bos.value(), out);
  Packed packed;
  bool isConversation = false;
  bool cut = false;
  const auto add = [&](std::span<const TokenId> tokens) {
    if (!rows) writeTokens(out, tokens);
    cut = (rows && rows->add(tokens)) || cut;
  };
  const auto close = [&] {
    if (packed.documents == 0 || !bos) return;
    if (cut && isConversation) ++packed.cutConversations;
    const TokenId end = isConversation ? *bos | noLoss : *bos;
    add({&end, 1});
    if (rows) rows->close();
    cut = false;
  };
  encodeFiles(files, tokenizer, [&](const Part& part) {
    const bool hasItsBos = !part.continues && packed.documents > 0 && bos && !rows;
    if (!part.continues) {
      close();
      ++packed.documents;
      isConversation = part.isConversation;
    }
    add(std::span(part.tokens).subspan(hasItsBos ? 1 : 0));
  });
  close();
  if (rows) rows->flush();
  return packed;
}

}  // namespace trestle
