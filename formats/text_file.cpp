#include "formats/text_file.h"

#include <nlohmann/json.hpp>

#include "formats/description.h"
#include "formats/file.h"
#include "formats/json_limits.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

using nlohmann::json;

constexpr size_t blockBytes = size_t{1} << 20;
constexpr size_t documentLimit = size_t{1} << 28;
constexpr std::string_view blanks = " \t\r\n";
constexpr std::string_view byteOrderMark = "\xef\xbb\xbf";

TextFile::Unit unitOf(const std::filesystem::path& path) {
  const std::string ending = endingOf(path);
  return ending == ".jsonl" || ending == ".ndjson" || ending == ".json" ? TextFile::Unit::json
                                                                        : TextFile::Unit::file;
}

bool isBlank(std::string_view text) { return text.find_first_not_of(blanks) == std::string_view::npos; }

size_t afterLine(std::string_view text, size_t from) {
  return std::min(text.find('\n', from), text.size() - 1) + 1;
}

/// The next place where the usual patterns end a word whatever surrounds it, so that the parts give the
/// tokens of the whole: between a letter and a space, or after a lone line break. Failing that, any
/// character.
size_t betweenWords(std::string_view text, size_t from) {
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(text[at]); };
  const auto isLetter = [&](size_t at) { return (byte(at) | 0x20U) >= 'a' && (byte(at) | 0x20U) <= 'z'; };
  for (size_t at = from; at < text.size(); ++at) {
    const bool startsLine = text[at - 1] == '\n' && byte(at - 2) > ' ' && byte(at) >= '0';
    const bool overdue = at > from + (4 * blockBytes) && !continuesCharacter(text[at]) && text[at] != '\n';
    if ((isLetter(at - 1) && text[at] == ' ') || startsLine || overdue) return at;
  }
  return text.size();
}

std::string withoutCarriageReturns(std::string_view text) {
  std::string clean;
  for (size_t end = 0; (end = text.find("\r\n")) != std::string_view::npos; text.remove_prefix(end + 1))
    clean += text.substr(0, end);
  return clean += text;
}

std::string textAt(const json& object, const std::string& key, const char* owner) {
  if (!object.is_object()) throw InputError("{} must be a JSON object, not {}", owner, object.type_name());
  if (!object.contains(key)) {
    std::vector<std::string> keys;
    for (const auto& item : object.items()) keys.push_back(item.key());
    throw InputError("{} has no '{}'{}", owner, key, keys.empty() ? "" : ", only " + join(keys));
  }
  const json& value = object.at(key);
  if (!value.is_string()) throw InputError("'{}' must be a string, not {}", key, value.type_name());
  return value.get<std::string>();
}

Document parseLine(std::string_view line, const std::string& field) {
  json object;
  try {
    object = json::parse(withinJsonLimits(line));
  } catch (const json::parse_error& problem) {
    throw InputError("not valid JSON at byte {} of the line; each line must hold one whole object",
                     problem.byte);
  } catch (const json::out_of_range&) {
    throw InputError("a number is too large");
  }
  const std::string key = object.contains(field) ? field : "messages";
  if (!object.contains(key) || !object.at(key).is_array()) return {textAt(object, field, "the line")};
  Document document;
  for (const json& message : object.at(key))
    document.messages.push_back(
        {textAt(message, "role", "a message"), textAt(message, "content", "a message")});
  return document;
}

}  // namespace

TextFile::TextFile(const std::filesystem::path& path, std::optional<Unit> unit, std::string field)
    : name_(path.string()),
      file_(path),
      text_(file_.text()),
      unit_(unit.value_or(unitOf(path))),
      field_(std::move(field)) {
  if (text_.starts_with("\xff\xfe") || text_.starts_with("\xfe\xff"))
    throw InputError("{} is UTF-16 text; save it as UTF-8", name_);
  if (text_.substr(0, 64).find('\0') != std::string_view::npos)
    throw InputError("{} is not UTF-8 text; if it is compressed, unpack it", name_);
  if (text_.find('\n') == std::string_view::npos && text_.find('\r') != std::string_view::npos)
    throw InputError("{} ends its lines with CR alone, as old Macs did; save it with LF or CRLF", name_);
  if (text_.starts_with(byteOrderMark)) text_.remove_prefix(byteOrderMark.size());
}

size_t TextFile::endOfDocument(size_t from) const {
  size_t end = afterLine(text_, from);
  while (unit_ == Unit::paragraph && end < text_.size()) {
    const size_t start = std::exchange(end, afterLine(text_, end));
    if (isBlank(text_.substr(start, end - start))) break;
  }
  return end;
}

std::vector<std::string_view> TextFile::blocks() const {
  std::vector<std::string_view> blocks;
  for (size_t start = 0; start < text_.size(); start += blocks.back().size()) {
    const size_t from = start + blockBytes;
    blocks.push_back(
        text_.substr(start, (unit_ == Unit::file ? betweenWords(text_, from) : endOfDocument(from)) - start));
  }
  return blocks;
}

Document TextFile::parse(std::string_view source) const {
  if (unit_ == Unit::file)
    return {.text = withoutCarriageReturns(source), .continues = source.data() != text_.data()};
  if (source.size() > documentLimit)
    throw InputError("the document is longer than the limit of {} MiB", documentLimit >> 20U);
  if (unit_ == Unit::json) return parseLine(source, field_);
  const size_t end = source.find('\n', source.find_last_not_of(blanks));
  source = source.substr(0, end);
  if (source.ends_with('\r')) source.remove_suffix(1);
  return {withoutCarriageReturns(source)};
}

void TextFile::read(std::string_view block, const std::function<void(const Document&)>& visit) const {
  const size_t end = (block.data() - text_.data()) + block.size();
  size_t at = end - block.size();
  try {
    if (const size_t valid = validUtf8Start(block).size(); valid < block.size()) {
      at += valid;
      throw InputError("the byte 0x{:02x} is not UTF-8; save the file as UTF-8",
                       static_cast<unsigned char>(text_[at]));
    }
    for (size_t next = 0; at < end; at = next) {
      next = unit_ == Unit::file ? end : afterLine(text_, at);
      if (unit_ != Unit::file && isBlank(text_.substr(at, next - at))) continue;
      if (unit_ == Unit::paragraph) next = endOfDocument(at);
      const Document document = parse(text_.substr(at, next - at));
      if (!document.text.empty() || !document.messages.empty()) visit(document);
    }
  } catch (const InputError& problem) {
    throw InputError("{}:{}: {}", name_, std::ranges::count(text_.substr(0, at), '\n') + 1, problem.what());
  }
}

}  // namespace trestle
