#include "convert/renames.h"

#include "formats/description.h"
#include "formats/file.h"

namespace trestle {
namespace {

constexpr int64_t mostBytes = int64_t{1} << 22;

/// What each star stands for, then the rest of the name. A star takes as little as it can, unless it is last.
std::optional<std::vector<std::string_view>> match(std::string_view name,
                                                   const std::vector<std::string>& pieces) {
  const auto endsPart = [&](size_t at) { return at == name.size() || name[at] == '.'; };
  if (!name.starts_with(pieces[0])) return std::nullopt;
  std::vector<std::string_view> found;
  size_t at = pieces[0].size();
  for (size_t i = 1; i < pieces.size(); ++i) {
    const std::string& piece = pieces[i];
    const bool isLast = i + 1 == pieces.size();
    size_t next = isLast && piece.empty() ? name.size() : name.find(piece, at);
    while (isLast && next != std::string_view::npos && !endsPart(next + piece.size()))
      next = name.find(piece, next + 1);
    if (next == std::string_view::npos) return std::nullopt;
    found.push_back(name.substr(at, next - at));
    at = next + piece.size();
  }
  if (!endsPart(at)) return std::nullopt;
  found.push_back(name.substr(at));
  return found;
}

}  // namespace

Renames::Renames(const std::vector<std::string>& rules) {
  for (const std::string& rule : rules) {
    if (rule.find('=') != std::string::npos) {
      add(rule, "");
      continue;
    }
    std::string text = readFile(rule, mostBytes);
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    int64_t number = 0;
    for (const std::string& line : split(text, '\n')) {
      ++number;
      const std::string_view content = trim(std::string_view(line).substr(0, line.find('#')));
      if (!content.empty()) add(content, fmt::format("{}:{}: ", rule, number));
    }
  }
}

void Renames::add(std::string_view text, const std::string& place) {
  Rule rule{fmt::format("{}the rename '{:.200}'", place, text)};
  const std::vector<std::string> sides = split(text, '=');
  if (sides.size() != 2 || sides[0].empty()) throw InputError("{} is not FROM=TO", rule.text);
  rule.from = split(sides[0], '*');
  if (!sides[1].empty()) rule.to = split(sides[1], '*');
  if (rule.to.size() > rule.from.size()) throw InputError("{} has more stars in TO than in FROM", rule.text);
  rules_.push_back(std::move(rule));
}

std::optional<std::string> Renames::apply(const std::string& name) {
  for (Rule& rule : rules_) {
    const auto found = match(name, rule.from);
    if (!found) continue;
    rule.used = true;
    if (rule.to.empty()) return "";
    std::string renamed = rule.to[0];
    for (size_t i = 1; i < rule.to.size(); ++i) renamed.append((*found)[i - 1]).append(rule.to[i]);
    return renamed.append(found->back());
  }
  return std::nullopt;
}

void Renames::checkAllUsed(const std::vector<std::string>& names) const {
  for (const Rule& rule : rules_) {
    if (!rule.used)
      throw InputError("{} applies to no tensor; {:.400}", rule.text, suggest(join(rule.from, "*"), names));
  }
}

}  // namespace trestle
