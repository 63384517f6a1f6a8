// iniparser reads the settings. It knows no line numbers, merges duplicates silently and prints its errors,
// so a pass over the lines first finds the headers and refuses whatever it would reject or misread.
#include "formats/ini_syntax.h"

#if __has_include(<iniparser/iniparser.h>)
#include <iniparser/iniparser.h>
#else
#include <iniparser.h>
#endif

#include <algorithm>
#include <memory>
#include <span>
#include <unordered_map>

#include "formats/file.h"
#include "formats/ini.h"
#include "formats/ini_size.h"

namespace trestle {
namespace {

constexpr int64_t fileLimit = int64_t{16} << 20;
constexpr size_t lineLimit = 1022;  // iniparser's.
constexpr size_t keyLimit = 256;
constexpr size_t none = std::string_view::npos;

/// A header or a setting, with its continuation lines joined.
struct Line {
  int64_t number;
  std::string text;
  bool header = false;
  std::string name;  ///< The section's name, or the key.
  std::string value;
};

bool isComment(std::string_view text) {
  text = trim(text);
  return text.empty() || text[0] == '#' || text[0] == ';';
}

/// Text pasted from a web page has no-break spaces. Before any quote, they become plain ones.
std::string takeLine(std::string_view& text) {
  std::string line(text.substr(0, text.find_first_of("\r\n")));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
  const size_t quote = line.find_first_of("\"'");
  for (size_t at = 0; (at = line.find("\xc2\xa0", at)) < quote;) line.replace(at, 2, "  ");
  return line;
}

std::vector<Line> splitLines(std::string_view text, const std::string& file) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw InputError("{}: the file is in UTF-16; save it as UTF-8", file);
  }
  if (text.find('\0') != none)
    throw InputError("{}: not an INI file in UTF-8: it is binary, or UTF-16", file);
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);

  std::vector<Line> lines;
  const Origin origin{file};
  IniSize size;
  for (int64_t number = 1; !text.empty(); ++number) {
    Line line{number, std::string(trim(takeLine(text)))};
    bool inComment = line.text.find_first_of("#;") != none;
    while (line.text.ends_with('\\')) {
      line.text.pop_back();
      if (text.empty()) continue;
      const std::string next = takeLine(text);
      ++number;
      if (inComment && !isComment(next)) {
        warn(fmt::format("{}:{}: this line is part of the comment above, which ends in a backslash", file,
                         number));
      }
      inComment = false;
      line.text += next;
      line.text.resize(line.text.find_last_not_of(" \t\f\v") + 1);
    }
    if (isComment(line.text)) continue;
    size.add(line.text.starts_with('[') ? IniSize{.sections = 1} : IniSize{.settings = 1}, origin);
    lines.push_back({line.number, std::string(trim(line.text))});
  }
  return lines;
}

/// Fills in `header` and `name`.
void classify(Line& line) {
  const std::string_view text = line.text;
  if (text.size() > lineLimit) {
    throw InputError("the line has {} characters; the limit is {}, continuation lines included", text.size(),
                     lineLimit);
  }
  line.header = text.starts_with('[');
  if (line.header) {
    const size_t close = text.find(']');
    if (close == none) throw InputError("'{}' has no closing ]", text);
    if (!isComment(text.substr(close + 1))) throw InputError("only a comment may follow the ] in '{}'", text);
    line.name = toLower(trim(text.substr(1, close - 1)));
    return;
  }
  const size_t equals = text.find_first_of("=#;");
  if (equals == none || equals == 0 || text[equals] != '=') {
    throw InputError("'{}' is not a [section], a key = value or a # comment", text);
  }
  line.name = toLower(trim(text.substr(0, equals)));
  const std::string_view value = trim(text.substr(equals + 1));
  if (value.starts_with('"') || value.starts_with('\'')) {
    const size_t close = value.find(value[0], 1);
    if (close == none) throw InputError("'{}' has no closing quote", text);
    if (!isComment(value.substr(close + 1))) {
      throw InputError("only a comment may follow the closing quote in '{}'; quote all of the value or none",
                       text);
    }
  }
}

/// Fills in `value`. Each setting gets a section of its own, so that iniparser keeps repeated keys apart.
void parseValues(std::span<Line> lines) {
  std::string text;
  for (const Line& line : lines) {
    if (!line.header) text += fmt::format("[{}]\n{}\n", line.number, line.text);
  }
  const MemoryFile file(text);
  const std::unique_ptr<dictionary, void (*)(dictionary*)> parsed(iniparser_load(file.path().c_str()),
                                                                  iniparser_freedict);
  if (!parsed) throw Error("iniparser could not read {}", file.path());
  for (Line& line : lines) {
    if (line.header) continue;
    // Asked for as it is spelt, since iniparser lowers its case by the host program's locale.
    const std::string key = fmt::format("{}:{}", line.number, trim(line.text.substr(0, line.text.find('='))));
    line.value = iniparser_getstring(parsed.get(), key.c_str(), "");
  }
}

/// `header` is where the section was last opened.
void addSetting(Section& section, const Origin& header, Setting setting) {
  const Setting* earlier = section.find(setting.key);
  if (earlier == nullptr) {
    if (section.settings.size() == keyLimit) {
      throw InputError("{}[{}] has more than {} keys", setting.origin.prefix(), section.name, keyLimit);
    }
    section.settings.push_back(std::move(setting));
    return;
  }
  const bool definesLayer =
      (setting.key == "type" || setting.key == "backbone") && !isReservedSection(section.name);
  if (definesLayer && header.place != section.origin.place) {
    throw InputError("{}there is already a layer [{}], at {}; give each layer its own name", header.prefix(),
                     section.name, section.origin.place);
  }
  if (earlier->value != setting.value) {
    throw InputError("{}[{}] {} is '{}' here but '{}' at {}; keep one", setting.origin.prefix(), section.name,
                     setting.key, setting.value, earlier->value, earlier->origin.place);
  }
}

std::string lineOf(const Section& section, const Setting& setting) {
  const std::string& value = setting.value;
  const bool plain = value.find_first_of("#;\"'") == none && !value.ends_with('\\') && trim(value) == value;
  const std::string quote = value.find('"') == none ? "\"" : "'";
  const std::string line = fmt::format("{0} = {1}{2}{1}", setting.key, plain ? "" : quote, value);
  if (line.size() > lineLimit || value.find_first_of(quote + "\r\n") != none) {
    throw InputError(
        "[{}] {} does not fit a line of an INI file, which has at most {} characters and one kind of quote; "
        "save a .safetensors file instead",
        section.name, setting.key, lineLimit);
  }
  return line + "\n";
}

}  // namespace

std::string toIni(const Description& description) {
  std::string text;
  for (const Section& section : description) {
    const std::string header = section.name.find(']') == none ? section.name : "";
    text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", header);
    for (const Setting& setting : section.settings) {
      if (setting.key != "name" || setting.value != header) text += lineOf(section, setting);
    }
  }
  return text;
}

Description readIniSections(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const auto place = [&](const Line& line) { return fmt::format("{}:{}", path.string(), line.number); };
  std::vector<Line> lines = splitLines(readFile(path, fileLimit), path.string());
  for (Line& line : lines) namingFile(place(line), [&] { classify(line); });
  if (!lines.empty() && !lines[0].header) {
    throw InputError("{}: '{}' comes before the first [section]", place(lines[0]), lines[0].text);
  }
  // A few lines at a time, because iniparser's dictionary takes time quadratic in its size.
  constexpr size_t batch = 60;
  for (size_t first = 0; first < lines.size(); first += batch) {
    parseValues(std::span(lines).subspan(first, std::min(batch, lines.size() - first)));
  }

  Description sections;
  std::unordered_map<std::string, size_t> positions;
  size_t current = 0;
  Origin header;
  for (Line& line : lines) {
    Origin origin{place(line), folder};
    if (line.header) {
      header = std::move(origin);
      current = line.name.empty() ? sections.size()
                                  : positions.try_emplace(line.name, sections.size()).first->second;
      if (current == sections.size()) sections.push_back({line.name, {}, header});
    } else {
      addSetting(sections[current], header, {std::move(line.name), std::move(line.value), std::move(origin)});
    }
  }
  return sections;
}

}  // namespace trestle
