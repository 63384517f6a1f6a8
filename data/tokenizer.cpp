#include "data/tokenizer.h"

#include <atomic>
#include <bit>
#include <ostream>
#include <unordered_map>

#include "data/merges.h"
#include "data/openings.h"
#include "data/pattern.h"
#include "data/profile.h"
#include "engine/system.h"
#include "formats/description.h"
#include "formats/file.h"
#include "formats/safetensors.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

constexpr int64_t fileLimit = int64_t{1} << 28;
constexpr const char* gpt2Regex =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view replacement = "\xef\xbf\xbd";

using Added = TokenizerSpec::Added;

/// Finds added tokens: the leftmost, and of those the longest.
class AddedTokens {
 public:
  void add(std::string text, const Added& token) {
    std::vector<size_t>& lengths = lengths_[static_cast<unsigned char>(text[0])];
    if (lengths.empty()) firstBytes_ += text[0];
    const auto place = std::ranges::lower_bound(lengths, text.size(), std::greater());
    if (place == lengths.end() || *place != text.size()) lengths.insert(place, text.size());
    tokens_.emplace(std::move(text), &token);
  }

  /// Appends the tokens to `ids`, and visits the text between them.
  template <class Visit>
  void split(std::string_view text, Specials specials, std::vector<TokenId>& ids, const Visit& visit) const {
    size_t start = 0;
    for (size_t at = 0; !tokens_.empty() && at < text.size();) {
      if (firstBytes_.size() == 1) at = text.find(firstBytes_[0], at);
      if (at == std::string_view::npos) break;
      const auto [token, length] = startOf(text.substr(at));
      if (token != nullptr && (!token->special || specials == Specials::asTokens)) {
        if (at > start) visit(text.substr(start, at - start));
        ids.push_back(token->id);
        start = at + length;
      }
      at += length;
    }
    if (start < text.size()) visit(text.substr(start));
  }

 private:
  /// With its length; else null and 1.
  std::pair<const Added*, size_t> startOf(std::string_view text) const {
    for (const size_t length : lengths_[static_cast<unsigned char>(text[0])]) {
      const auto found = length <= text.size() ? tokens_.find(text.substr(0, length)) : tokens_.end();
      if (found != tokens_.end()) return {found->second, length};
    }
    return {nullptr, 1};
  }

  std::map<std::string, const Added*, std::less<>> tokens_;
  /// Of the tokens that start with each byte, longest first.
  std::array<std::vector<size_t>, 256> lengths_;
  std::string firstBytes_;
};

/// A short word and its ids, in one line of the processor's cache.
struct alignas(64) KnownWord {
  std::array<char, 22> text{};
  uint8_t length = 0;
  uint8_t count = 0;
  std::array<TokenId, 10> ids{};
};

std::string tokenizerInCheckpoint(const std::filesystem::path& path) {
  const Metadata file = readSafetensorsMetadata(path);
  const DataProfile profile = file.contains("data")
                                  ? namingFile(path, [&] { return profileFromJson(file.at("data")); })
                                  : DataProfile{};
  for (const auto& [layer, input] : profile.inputs) {
    if (!input.names.tokenizer.empty()) return input.names.tokenizer;
  }
  throw InputError("{} holds no tokenizer; a model gets one by training on a text data set", path.string());
}

}  // namespace

struct Tokenizer::Tables {
  explicit Tables(TokenizerSpec given) : spec(std::move(given)), merges(spec.merges), texts(spec.vocabulary) {
    for (const std::string& regex : spec.patterns) patterns.emplace_back(regex);
    if (spec.gpt2Pattern) patterns.emplace_back(gpt2Regex);
    for (const Added& token : spec.added) {
      (token.normalized ? afterNfc : beforeNfc)
          .add(token.normalized && spec.nfc ? toNfc(token.text) : token.text, token);
      texts.resize(std::max<size_t>(texts.size(), token.id + 1));
    }
    byteIds.fill(Symbol::none);
    for (TokenId id = 0; id < std::ssize(spec.vocabulary); ++id) {
      const std::optional<std::string> bytes = unspell(spec.vocabulary[id]);
      if (!bytes || bytes->empty()) continue;
      texts[id] = *bytes;
      if (bytes->size() == 1) byteIds[static_cast<unsigned char>(bytes->front())] = id;
      if (spec.ignoreMerges) wholeWords.emplace(texts[id], id);
    }
    for (const Added& token : spec.added) {
      if (token.special) wholeWords.erase(token.text);
      if (texts[token.id].empty()) texts[token.id] = token.text;
    }
  }

  TokenizerSpec spec;
  Merges merges;
  /// The bytes of each id.
  std::vector<std::string> texts;
  std::vector<Pattern> patterns;
  AddedTokens beforeNfc;
  AddedTokens afterNfc;
  std::array<TokenId, 256> byteIds{};
  std::unordered_map<std::string_view, TokenId> wholeWords;
  mutable std::atomic_flag warnedOfByte;
};

class Tokenizer::Encoder::Work {
 public:
  explicit Work(std::shared_ptr<const Tables> tables)
      : tables_(std::move(tables)), patterns_(tables_->patterns) {}

  void append(std::string_view bytes, std::vector<TokenId>& ids, Specials specials) {
    // The memory of words grows with the work, so that a short text does not pay for a large one.
    bytesSeen_ += bytes.size();
    const size_t slots = std::bit_ceil(std::min<size_t>(bytesSeen_ / 16, 1U << 16U));
    if (slots > known_.size()) {
      os::reserve(known_, static_cast<int64_t>(slots));
      os::reserve(openings_, static_cast<int64_t>(slots));
      known_.assign(slots, {});
      openings_.assign(slots, {});
    }
    while (!bytes.empty()) {
      const std::string_view text = validUtf8Start(bytes);
      tables_->beforeNfc.split(text, specials, ids, [&](std::string_view raw) {
        const std::string composed = tables_->spec.nfc ? toNfc(raw) : "";
        tables_->afterNfc.split(tables_->spec.nfc ? composed : raw, specials, ids,
                                [&](std::string_view piece) { appendPiece(piece, 0, ids); });
      });
      if (text.size() < bytes.size()) appendWord(bytes.substr(text.size(), 1), ids);
      bytes.remove_prefix(std::min(text.size() + 1, bytes.size()));
    }
  }

 private:
  /// Takes a piece through the patterns from `step` on.
  void appendPiece(std::string_view piece, size_t step, std::vector<TokenId>& ids) {
    const TokenizerSpec& spec = tables_->spec;
    if (spec.prefixSpace && step == spec.patterns.size() && !piece.starts_with(' ')) {
      appendPiece(" " + std::string(piece), step, ids);
    } else if (step == patterns_.size()) {
      appendWord(piece, ids);
    } else if (step + 1 == patterns_.size() && (spec.gpt2Pattern || !spec.prefixSpace)) {
      appendWords(piece, ids);
    } else {
      patterns_[step].split(piece, [&](std::string_view part) { appendPiece(part, step + 1, ids); });
    }
  }

  /// By the last pattern, whose matches need nothing more done to them.
  void appendWords(std::string_view piece, std::vector<TokenId>& ids) {
    size_t at = 0;
    while (at + WordStarts::stretch + Opening::reach <= piece.size()) at = appendStretch(piece, at, ids);
    while (at < piece.size()) at = appendMatch(piece, at, ids);
  }

  size_t appendMatch(std::string_view piece, size_t at, std::vector<TokenId>& ids) {
    return patterns_.back().step(piece, at, [&](std::string_view word) { appendWord(word, ids); });
  }

  /// Returns where its last word ends.
  size_t appendStretch(std::string_view piece, size_t first, std::vector<TokenId>& ids) {
    const char* const text = &piece[first];
    KnownOpening* const table = openings_.data();
    const size_t last = openings_.size() - 1;
    std::array<TokenId, WordStarts::stretch + std::tuple_size_v<decltype(KnownOpening::ids)>>
        found;  // NOLINT(*-member-init)
    TokenId* end = found.data();
    WordStarts starts(text);
    for (uint16_t* start = starts.begin();;) {
      const size_t length = start[1] - start[0];
      const Opening opening(text + start[0], length);
      KnownOpening& known = table[opening.hash() & last];
      if (known.opening == opening && known.length == length && known.count > 0 &&
          start[1] < WordStarts::stretch) {
        std::memcpy(end, known.ids.data(), sizeof known.ids);
        end += known.count;
        ++start;
        continue;
      }
      ids.insert(ids.end(), found.data(), std::exchange(end, found.data()));
      const size_t at = appendOpening(piece, first + start[0], opening, known, ids) - first;
      if (at >= WordStarts::stretch) return first + at;
      while (start[1] <= at) ++start;
      start[0] = at;
    }
  }

  /// Returns where its word ends.
  size_t appendOpening(std::string_view piece, size_t at, const Opening& opening, KnownOpening& known,
                       std::vector<TokenId>& ids) {
    if (known.opening != opening)
      known = {opening, static_cast<uint8_t>(patterns_.back().settledBy(piece.substr(at, opening.size())))};
    if (known.length == 0) return appendMatch(piece, at, ids);
    const size_t first = ids.size();
    appendWord(piece.substr(at, known.length), ids);
    known.count = ids.size() - first <= known.ids.size() ? ids.size() - first : 0;
    std::copy_n(ids.data() + first, known.count, known.ids.data());
    return at + known.length;
  }

  void appendWord(std::string_view word, std::vector<TokenId>& ids) {
    if (const TokenId id = tables_->byteIds[static_cast<unsigned char>(word[0])];
        word.size() == 1 && id != Symbol::none) {
      ids.push_back(id);
      return;
    }
    if (word.size() > sizeof KnownWord::text) {
      appendNewWord(word, ids);
      return;
    }
    KnownWord& known = known_[std::hash<std::string_view>()(word) & (known_.size() - 1)];
    if (word == std::string_view(known.text.data(), known.length)) {
      for (size_t i = 0; i < known.count; ++i) ids.push_back(known.ids[i]);
      return;
    }
    const size_t first = ids.size();
    appendNewWord(word, ids);
    if (ids.size() - first > known.ids.size()) return;
    known.length = word.copy(known.text.data(), word.size());
    known.count = ids.size() - first;
    std::copy_n(ids.data() + first, known.count, known.ids.data());
  }

  void appendNewWord(std::string_view word, std::vector<TokenId>& ids) {
    if (const auto whole = tables_->wholeWords.find(word); whole != tables_->wholeWords.end()) {
      ids.push_back(whole->second);
      return;
    }
    const size_t first = ids.size();
    for (const char each : word) {
      const auto byte = static_cast<unsigned char>(each);
      if (tables_->byteIds[byte] != Symbol::none) {
        ids.push_back(tables_->byteIds[byte]);
      } else if (!tables_->warnedOfByte.test_and_set()) {
        warn(fmt::format("the tokenizer has no token for the byte 0x{:02x}; such bytes are left out", byte));
      }
    }
    tables_->merges.apply(ids, first, scratch_);
  }

  std::shared_ptr<const Tables> tables_;
  std::vector<Pattern> patterns_;
  std::vector<KnownWord> known_;
  std::vector<KnownOpening> openings_;
  size_t bytesSeen_ = 0;
  Merges::Scratch scratch_;
};

Tokenizer::Tokenizer(TokenizerSpec spec) : tables_(std::make_shared<const Tables>(std::move(spec))) {}

Tokenizer Tokenizer::load(const std::filesystem::path& path) {
  if (endingOf(path) == ".gguf") {
    throw InputError(
        "{} is a model; `trestle convert` makes a folder of it, whose tokenizer.json can be given",
        path.string());
  }
  const bool isCheckpoint = endingOf(path) == ".safetensors";
  const std::string text = isCheckpoint ? tokenizerInCheckpoint(path) : readFile(path, fileLimit);
  return namingFile(path, [&] { return Tokenizer(tokenizerFromJson(text)); });
}

Tokenizer Tokenizer::bytes(bool withSpecials) {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte)
    spec.vocabulary.push_back(spell(std::string(1, static_cast<char>(byte))));
  for (TokenId id = 256; const std::string_view text : {documentToken, turnStartToken, turnEndToken}) {
    if (withSpecials) spec.added.push_back({std::string(text), id++});
  }
  return Tokenizer(std::move(spec));
}

void Tokenizer::save(const std::filesystem::path& path) const {
  writeAtomically(path, [&](std::ostream& out) { out << toJson(spec()) << '\n'; });
}

const TokenizerSpec& Tokenizer::spec() const { return tables_->spec; }

TokenId Tokenizer::size() const { return static_cast<TokenId>(tables_->texts.size()); }

std::optional<TokenId> Tokenizer::find(std::string_view text) const {
  const auto found = std::ranges::find(spec().added, text, &Added::text);
  return found == spec().added.end() ? std::nullopt : std::optional(found->id);
}

std::optional<TokenId> Tokenizer::bos() const {
  const auto first = std::ranges::find_if(spec().added, &Added::special);
  return spec().bos || first == spec().added.end() ? spec().bos : first->id;
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, Specials specials) const {
  std::vector<TokenId> ids;
  os::reserve(ids, std::ssize(text) / 3);
  Encoder(*this).append(text, ids, specials);
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids) const {
  std::string text;
  for (const TokenId id : ids) {
    if (id < 0 || id >= size() || tables_->texts[id].empty())
      throw InputError("no token has the id {}; the tokenizer's go up to {}", id, size() - 1);
    text += tables_->texts[id];
  }
  return text;
}

Tokenizer::Encoder::Encoder(const Tokenizer& tokenizer) : work_(std::make_unique<Work>(tokenizer.tables_)) {}
Tokenizer::Encoder::Encoder(Encoder&&) noexcept = default;
Tokenizer::Encoder::~Encoder() = default;

void Tokenizer::Encoder::append(std::string_view text, std::vector<TokenId>& ids, Specials specials) {
  work_->append(text, ids, specials);
}

std::string Tokenizer::Decoder::push(TokenId id) {
  pending_ += tokenizer_.decode({&id, 1});
  std::string text;
  std::string_view rest = pending_;
  while (true) {
    const std::string_view valid = validUtf8Start(rest);
    text += valid;
    rest.remove_prefix(valid.size());
    if (rest.empty()) break;
    // A first byte says with its leading ones how long the character is.
    const size_t needed = std::countl_one(static_cast<unsigned char>(rest[0]));
    size_t length = 1;
    while (length < std::min(needed, rest.size()) && continuesCharacter(rest[length])) ++length;
    if (length == rest.size() && length < needed && needed <= 4) break;
    text += replacement;
    rest.remove_prefix(length);
  }
  pending_ = std::string(rest);
  return text;
}

std::string Tokenizer::Decoder::finish() {
  return std::string(std::exchange(pending_, {}).empty() ? "" : replacement);
}

}  // namespace trestle
