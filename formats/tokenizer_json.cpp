#include "formats/tokenizer_json.h"

#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "formats/json_limits.h"
#include "formats/utf8.h"
#include "graph/error.h"

namespace trestle {
namespace {

using nlohmann::json;

/// A printable byte of Latin-1 stands for itself, and the other 68 for the characters from 256 on.
struct Alphabet {
  std::array<char32_t, 256> characters{};
  std::array<std::optional<char>, 256 + 68> bytes;

  constexpr Alphabet() {
    for (char32_t byte = 0, next = 256; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      characters[byte] = printable ? byte : next++;
      bytes[characters[byte]] = std::optional(static_cast<char>(byte));
    }
  }
};
constexpr Alphabet alphabet;

/// Null if the key is absent.
const json& member(const json& object, const char* key) {
  static const json nothing;
  return object.contains(key) ? object.at(key) : nothing;
}

const json::array_t& items(const json& list) { return list.get_ref<const json::array_t&>(); }
const std::string& textOf(const json& text) { return text.get_ref<const std::string&>(); }

InputError unsupported(std::string_view part, std::string_view name, std::string_view supported) {
  return InputError("the {} '{}' is not supported, only {}", part, name, supported);
}

/// Each key must be among those that are understood, or else be null, false, 0 or empty.
void checkKeys(const json& object, std::string_view owner, const std::set<std::string_view>& understood) {
  for (const auto& [key, value] : object.get_ref<const json::object_t&>()) {
    const bool off =
        value.empty() || value == false || value == 0 || (value.is_string() && textOf(value).empty());
    if (!off && !understood.contains(key)) throw InputError("'{}' in {} is not supported", key, owner);
  }
}

/// The parts of a stage in order, out of any Sequences.
std::vector<const json*> partsOf(const json& stage, const char* listKey) {
  std::vector<const json*> parts;
  for (std::vector pending{&stage}; !pending.empty();) {
    const json& part = *pending.back();
    pending.pop_back();
    if (part.is_null()) continue;
    if (part.at("type") != "Sequence") {
      parts.push_back(&part);
      continue;
    }
    const json::array_t& list = items(part.at(listKey));
    for (size_t i = list.size(); i-- > 0;) pending.push_back(&list[i]);
  }
  return parts;
}

/// Tables have a place for every id, so one large number in a small file must not decide their size.
size_t idLimit(const json& file) {
  constexpr size_t mostUnused = size_t{1} << 16;
  return std::min<size_t>(
      file.at("model").at("vocab").size() + member(file, "added_tokens").size() + mostUnused, mostTokens);
}

TokenId idOf(const json& id, const std::string& token, size_t limit = mostTokens) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= limit)
    throw InputError("the id of '{}' must be a whole number below {}", token, limit);
  return id.get<TokenId>();
}

std::string patternOf(const json& split) {
  checkKeys(split, "a Split", {"type", "pattern", "behavior", "invert"});
  if (const json& behavior = member(split, "behavior"); !behavior.is_null() && behavior != "Isolated")
    throw unsupported("Split behavior", textOf(behavior), "Isolated");
  if (const json& literal = member(split.at("pattern"), "String"); !literal.is_null()) {
    std::string escaped;
    for (const char byte : textOf(literal)) {
      if (std::string_view(R"(\^$.|?*+()[]{})").find(byte) != std::string_view::npos) escaped += '\\';
      escaped += byte;
    }
    return escaped;
  }
  const json& regex = split.at("pattern").at("Regex");
  const std::string& pattern = textOf(regex.is_object() ? regex.at("pattern") : regex);
  // Only in Oniguruma's syntax, which version 1.0 has, is it the end of any line.
  if (regex.is_object() && regex.at("syntax") != "oniguruma" && pattern.find('$') != std::string::npos)
    throw InputError("'$' in a pattern of the syntax '{}' is not supported", textOf(regex.at("syntax")));
  return pattern;
}

/// Returns whether it ends with ByteLevel.
bool readPreTokenizer(const json& stage, TokenizerSpec& spec) {
  bool byteLevel = false;
  for (const json* part : partsOf(stage, "pretokenizers")) {
    const std::string& type = textOf(part->at("type"));
    if (byteLevel) throw InputError("the pre-tokenizer '{}' after ByteLevel is not supported", type);
    if (type == "Split") {
      spec.patterns.push_back(patternOf(*part));
    } else if (type == "Digits") {
      checkKeys(*part, type, {"type", "individual_digits"});
      spec.patterns.emplace_back(part->value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      checkKeys(*part, type, {"type", "add_prefix_space", "trim_offsets", "use_regex"});
      spec.prefixSpace = part->value("add_prefix_space", true);
      spec.gpt2Pattern = part->value("use_regex", true);
      byteLevel = true;
    } else {
      throw unsupported("pre-tokenizer", type, "ByteLevel, Split, Digits and Sequence");
    }
  }
  return byteLevel;
}

void readModel(const json& model, size_t limit, TokenizerSpec& spec) {
  checkKeys(model, "the model",
            {"type", "vocab", "merges", "ignore_merges", "byte_level", "unk_token", "fuse_unk"});
  spec.ignoreMerges = model.value("ignore_merges", false);
  std::unordered_map<std::string_view, TokenId> ids;
  for (const auto& [token, number] : model.at("vocab").get_ref<const json::object_t&>()) {
    const TokenId id = ids[token] = idOf(number, token, limit);
    if (token.empty()) throw InputError("token {} is empty", id);
    if (id >= std::ssize(spec.vocabulary)) spec.vocabulary.resize(id + 1);
    if (!spec.vocabulary[id].empty())
      throw InputError("'{}' and '{}' both have the id {}", spec.vocabulary[id], token, id);
    spec.vocabulary[id] = token;
  }
  // With a token for every byte, nothing is ever unknown.
  for (int byte = 0; byte < 256 && !member(model, "unk_token").is_null(); ++byte) {
    if (!ids.contains(spell(std::string(1, static_cast<char>(byte)))))
      throw InputError("'unk_token' in the model is not supported unless every byte has a token");
  }
  const auto find = [&](const std::string& token) {
    const auto found = ids.find(token);
    if (found != ids.end()) return found->second;
    throw InputError("merge {} needs '{}', which is not in the vocabulary", spec.merges.size() + 1, token);
  };
  for (const json& merge : items(model.at("merges"))) {
    const size_t space = merge.is_string() ? textOf(merge).find(' ') : std::string::npos;
    if (space == std::string::npos && merge.size() != 2)
      throw InputError("merge {} is not two tokens", spec.merges.size() + 1);
    const std::string left = merge.is_string() ? textOf(merge).substr(0, space) : textOf(merge.at(0));
    const std::string right = merge.is_string() ? textOf(merge).substr(space + 1) : textOf(merge.at(1));
    spec.merges.push_back({find(left), find(right), find(left + right)});
  }
}

void readAddedTokens(const json& list, size_t limit, TokenizerSpec& spec) {
  std::set<TokenId> ids;
  for (const json& token : items(list)) {
    const std::string& text = textOf(token.at("content"));
    checkKeys(token, fmt::format("the added token '{}'", text), {"id", "content", "special", "normalized"});
    const TokenId id = idOf(token.at("id"), text, limit);
    if (text.empty()) throw InputError("token {} is empty", id);
    const bool taken = id < std::ssize(spec.vocabulary) && !spec.vocabulary[id].empty();
    if (!ids.insert(id).second || (taken && spec.vocabulary[id] != text))
      throw InputError("the added token '{}' has the id {}, which is another token's", text, id);
    const bool special = token.value("special", false);
    spec.added.push_back({text, id, special, token.value("normalized", !special)});
  }
  std::ranges::sort(spec.added, {}, &TokenizerSpec::Added::id);
}

void readPostProcessor(const json& stage, TokenizerSpec& spec) {
  for (const json* part : partsOf(stage, "processors")) {
    const std::string& type = textOf(part->at("type"));
    if (type == "ByteLevel") continue;  // It changes only offsets.
    if (type != "TemplateProcessing")
      throw unsupported("post-processor", type, "ByteLevel and TemplateProcessing");
    const json::array_t& pieces = items(part->at("single"));
    const auto isText = [](const json& piece) { return piece.contains("Sequence") || piece.contains("seq"); };
    if (pieces.size() == 1 && isText(pieces[0])) continue;
    if (pieces.size() == 2 && !isText(pieces[0]) && isText(pieces[1]) && !spec.bos) {
      const json& name = member(pieces[0], "SpecialToken");
      const json& ids =
          (name.is_null() ? pieces[0] : part->at("special_tokens").at(textOf(name.at("id")))).at("ids");
      if (ids.size() == 1) spec.bos = idOf(ids.at(0), "the template's token");
      if (std::ranges::count(spec.added, spec.bos, &TokenizerSpec::Added::id) == 1) continue;
    }
    throw InputError("a TemplateProcessing may only put one added token before the text");
  }
}

TokenizerSpec read(const json& file) {
  if (!member(file, "model").is_object())
    throw InputError("it has no 'model', so it is not a tokenizer.json");
  if (const std::string version = file.value("version", "1.0"); version != "1.0" && version != "2.0")
    throw unsupported("version", version, "1.0 and 2.0");
  const json& model = file.at("model");
  if (const std::string type = model.value("type", model.contains("merges") ? "BPE" : "without merges");
      type != "BPE")
    throw unsupported("model", type, "BPE");
  checkKeys(file, "the file",
            {"version", "added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor", "decoder",
             "role_to_token"});
  TokenizerSpec spec;
  for (const json* part : partsOf(member(file, "normalizer"), "normalizers")) {
    if (part->at("type") != "NFC") throw unsupported("normalizer", textOf(part->at("type")), "NFC");
    spec.nfc = true;
  }
  if (!readPreTokenizer(member(file, "pre_tokenizer"), spec) && !model.value("byte_level", false))
    throw InputError("it has no ByteLevel pre-tokenizer, and only byte-level BPE is supported");
  for (const json* part : partsOf(member(file, "decoder"), "decoders")) {
    if (part->at("type") != "ByteLevel") throw unsupported("decoder", textOf(part->at("type")), "ByteLevel");
  }
  readModel(model, idLimit(file), spec);
  if (const json& added = member(file, "added_tokens"); !added.is_null())
    readAddedTokens(added, idLimit(file), spec);
  readPostProcessor(member(file, "post_processor"), spec);
  return spec;
}

json bosTemplate(const TokenizerSpec::Added& bos) {
  const auto piece = [](const char* kind, const std::string& id, int type) {
    return json{{kind, {{"id", id}, {"type_id", type}}}};
  };
  const json first = piece("SpecialToken", bos.text, 0);
  return {{"type", "TemplateProcessing"},
          {"single", {first, piece("Sequence", "A", 0)}},
          {"pair",
           {first, piece("Sequence", "A", 0), piece("SpecialToken", bos.text, 1), piece("Sequence", "B", 1)}},
          {"special_tokens", {{bos.text, {{"id", bos.text}, {"ids", {bos.id}}, {"tokens", {bos.text}}}}}}};
}

/// As the library would dump it, keys in order. A tree of it takes ten times the memory, at every start.
std::string modelText(const TokenizerSpec& spec) {
  const std::vector<std::string>& tokens = spec.vocabulary;
  std::vector<std::string> quoted(tokens.size());
  std::vector<TokenId> ids;
  for (TokenId id = 0; id < std::ssize(tokens); ++id) {
    quoted[id] = json(tokens[id]).dump();
    if (!tokens[id].empty()) ids.push_back(id);
  }
  std::ranges::sort(ids, {}, [&](TokenId id) -> const std::string& { return tokens[id]; });
  std::string text = fmt::format(R"({{"ignore_merges":{},"merges":[)", spec.ignoreMerges);
  for (const TokenizerSpec::Merge& merge : spec.merges)
    text.append(text.ends_with('[') ? "[" : ",[")
        .append(quoted[merge.left])
        .append(",")
        .append(quoted[merge.right]) += ']';
  text += R"(],"type":"BPE","vocab":{)";
  for (const TokenId id : ids)
    text.append(text.ends_with('{') ? "" : ",").append(quoted[id]).append(":") += std::to_string(id);
  return text += "}}";
}

}  // namespace

TokenizerSpec tokenizerFromJson(std::string_view text) {
  try {
    return read(json::parse(withinJsonLimits(text)));
  } catch (const json::exception& problem) {
    throw InputError("it is damaged, or not a tokenizer.json: {}", problem.what());
  }
}

std::string toJson(const TokenizerSpec& spec) {
  const json byteLevel{{"type", "ByteLevel"},
                       {"add_prefix_space", spec.prefixSpace},
                       {"trim_offsets", false},
                       {"use_regex", spec.gpt2Pattern}};
  json steps = json::array();
  for (const std::string& pattern : spec.patterns)
    steps.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}});
  steps.push_back(byteLevel);
  json file{{"version", "1.0"},
            {"added_tokens", json::array()},
            {"normalizer", spec.nfc ? json{{"type", "NFC"}} : json()},
            {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}},
            {"model", 0},
            {"post_processor", nullptr},
            {"decoder", byteLevel}};
  for (const TokenizerSpec::Added& token : spec.added) {
    file["added_tokens"].push_back({{"id", token.id},
                                    {"content", token.text},
                                    {"special", token.special},
                                    {"normalized", token.normalized},
                                    {"single_word", false},
                                    {"lstrip", false},
                                    {"rstrip", false}});
    if (spec.bos == token.id) file["post_processor"] = bosTemplate(token);
  }
  constexpr std::string_view key = R"("model":)";
  std::string text = file.dump();
  return text.replace(text.find(key) + key.size(), 1, modelText(spec));
}

std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) appendUtf8(spelling, alphabet.characters[static_cast<unsigned char>(byte)]);
  return spelling;
}

std::optional<std::string> unspell(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t character = takeCharacter(spelling);
    if (character >= alphabet.bytes.size() || !alphabet.bytes[character]) return std::nullopt;
    bytes += *alphabet.bytes[character];
  }
  return bytes;
}

}  // namespace trestle
