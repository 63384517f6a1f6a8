#include "data/piece_tokenizer.h"

#include <sentencepiece_processor.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "formats/description.h"
#include "formats/json_limits.h"
#include "formats/utf8.h"
#include "graph/error.h"

namespace trestle {
namespace {

using nlohmann::json;

constexpr std::string_view spaceMark = "\u2581";

std::string toHex(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text.append({digits[byte / 16], digits[byte % 16]});
  return text;
}

std::string fromHex(std::string_view text) {
  std::string bytes;
  for (size_t at = 0; at < text.size(); at += 2) {
    const std::string_view pair = text.substr(at, 2);
    unsigned char byte = 0;
    if (std::from_chars(pair.begin(), pair.end(), byte, 16).ptr != pair.begin() + 2)
      throw InputError("the model's SentencePiece tokenizer is damaged");
    bytes.push_back(static_cast<char>(byte));
  }
  return bytes;
}

TokenId idAt(const json& file, const char* key) {
  const json& id = file.at(key);
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= mostTokens)
    throw InputError("the model's tokenizer is damaged: its '{}' is not an id", key);
  return id.get<TokenId>();
}

}  // namespace

std::string toJson(const PieceSpec& spec) {
  return json{{"sentencepiece", toHex(spec.model)},
              {"pieces", spec.pieces},
              {"unknown", spec.unknown},
              {"end", spec.end},
              {"pad", spec.pad},
              {"start", spec.start}}
      .dump();
}

PieceSpec pieceSpecFromJson(const std::string& text) {
  try {
    const json file = json::parse(withinJsonLimits(text));
    PieceSpec spec{fromHex(file.at("sentencepiece").get_ref<const std::string&>()),
                   file.at("pieces"),
                   idAt(file, "unknown"),
                   idAt(file, "end"),
                   idAt(file, "pad"),
                   idAt(file, "start")};
    for (const TokenId id : {spec.unknown, spec.end, spec.pad}) {
      if (id >= std::ssize(spec.pieces))
        throw InputError("the model's tokenizer is damaged: it has no token {}", id);
    }
    return spec;
  } catch (const json::exception& problem) {
    throw InputError("the model's tokenizer is damaged, or is not SentencePiece: {:.200}", problem.what());
  }
}

PieceTokenizer::PieceTokenizer(PieceSpec spec)
    : spec_(std::move(spec)), processor_(std::make_shared<sentencepiece::SentencePieceProcessor>()) {
  if (!processor_->LoadFromSerializedProto(spec_.model).ok())
    throw InputError("it is not a SentencePiece model, or is cut short");
  ids_.reserve(spec_.pieces.size());
  // A run of unknown characters comes as one piece, which may spell a special token.
  for (TokenId id = 0; id < size(); ++id) {
    if (!isSpecial(id)) ids_.emplace(spec_.pieces[id], id);
  }
}

std::vector<TokenId> PieceTokenizer::encode(std::string_view text) const {
  if (text.size() > longestText) throw InputError("it is longer than {} MiB", longestText >> 20U);
  if (validUtf8Start(text).size() != text.size()) throw InputError("it is not UTF-8");
  const size_t codeEnd = text.starts_with(">>") ? text.find("<<") : std::string_view::npos;
  const size_t code = codeEnd == std::string_view::npos ? 0 : codeEnd + 2;
  std::vector<std::string> pieces;
  if (const auto status = processor_->Encode(text.substr(code), &pieces); !status.ok())
    throw InputError("SentencePiece cannot encode it: {}", status.ToString());
  if (code > 0) pieces.emplace(pieces.begin(), text.substr(0, code));

  std::vector<TokenId> ids;
  for (const std::string& piece : pieces) {
    const auto found = ids_.find(piece);
    ids.push_back(found == ids_.end() ? spec_.unknown : found->second);
  }
  ids.push_back(spec_.end);
  return ids;
}

std::string PieceTokenizer::decode(std::span<const TokenId> ids) const {
  std::vector<std::string> pieces;
  for (const TokenId id : ids) {
    if (id >= 0 && id < size() && !isSpecial(id)) pieces.push_back(spec_.pieces[id]);
  }
  std::string text;
  if (const auto status = processor_->Decode(pieces, &text); !status.ok())
    throw Error("SentencePiece cannot decode the tokens: {}", status.ToString());
  // A piece that only the other language's model knows comes back as it is.
  for (size_t at = text.find(spaceMark); at != std::string::npos; at = text.find(spaceMark, at))
    text.replace(at, spaceMark.size(), 1, ' ');
  return std::string(trim(text));
}

}  // namespace trestle
