#include "cli/terminal_text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>

#include "formats/utf8.h"

namespace trestle::cli {
namespace {

constexpr size_t none = std::string_view::npos;
// Parameters of the sequence that sets a style.
constexpr const char* code = ";36";
constexpr const char* faint = ";2";
/// By the number of marks.
constexpr std::array emphasis{"", ";3", ";1", ";1;3"};

std::string styled(std::string_view text, const std::string& style) {
  return style.empty() || text.empty() ? std::string(text)
                                       : "\033[0" + style + "m" + std::string(text) + "\033[0m";
}

size_t runAt(std::string_view text, size_t at) {
  return std::min(text.find_first_not_of(text[at], at), text.size()) - at;
}
bool isSpace(std::string_view text, size_t at) {
  return at >= text.size() || text[at] == ' ' || text[at] == '\t';
}
bool isWord(std::string_view text, size_t at) {
  return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
}

/// Where the run of marks at `at` is closed: `none` if it is not, and nothing if more text may change that.
/// Marks within a word are no emphasis, so 2*3*4 and snake_case_names stay as they are.
std::optional<size_t> closerOf(std::string_view text, size_t at, bool isWhole) {
  const size_t run = runAt(text, at);
  const bool isCode = text[at] == '`';
  if (!isWhole && at + run == text.size()) return {};
  if (!isCode && (run >= emphasis.size() || isWord(text, at - 1) || isSpace(text, at + run))) return none;
  for (size_t end = text.find(text[at], at + run); end != none;
       end = text.find(text[at], end + runAt(text, end))) {
    if (!isWhole && end + runAt(text, end) == text.size()) return {};
    if (runAt(text, end) == run && (isCode || (!isSpace(text, end - 1) && !isWord(text, end + run))))
      return end;
  }
  return isWhole ? std::optional(none) : std::nullopt;
}

/// Appends the text from `at` on, as far as it is certain, and returns how far that is.
size_t renderSpans(std::string_view text, size_t at, bool isWhole, const std::string& style,
                   std::string& out) {
  while (at < text.size()) {
    const size_t mark = std::min(text.find_first_of("*_`", at), text.size());
    out += styled(text.substr(at, mark - at), style);
    if (mark == text.size()) return mark;
    const std::optional<size_t> end = closerOf(text, mark, isWhole);
    if (!end) return mark;
    const size_t run = runAt(text, mark);
    if (*end == none) {
      out += styled(text.substr(mark, run), style);
      at = mark + run;
      continue;
    }
    const std::string_view inside = text.substr(mark + run, *end - mark - run);
    if (text[mark] == '`') {
      out += styled(inside, style + code);
    } else {
      renderSpans(inside, 0, true, style + emphasis.at(run), out);
    }
    at = *end + run;
  }
  return at;
}

}  // namespace

bool TerminalText::isShown(char32_t character) {
  const auto isAmong = [&](std::u32string_view set) { return set.find(character) != none; };
  const bool isControl = character < 0x20 || (character >= 0x7f && character < 0xa0);
  if (isControl) {
    // Any of them ends a sequence, so one that is left open hides a line at most.
    escape_ = character == 0x1b ? Escape::begun : Escape::none;
    if (character == 0x9b) escape_ = Escape::parameters;
    if (isAmong(U"\x90\x98\x9d\x9e\x9f")) escape_ = Escape::string;
    return isAmong(U"\t\n");
  }
  if (escape_ == Escape::none) return true;
  if (escape_ == Escape::begun && isAmong(U"[]PX^_")) {
    escape_ = character == '[' ? Escape::parameters : Escape::string;
  } else if (escape_ != Escape::string && character >= (escape_ == Escape::begun ? U'0' : U'@')) {
    escape_ = Escape::none;
  }
  return false;
}

std::string TerminalText::render(bool lineEnds) {
  const size_t first = line_.find_first_not_of(" \t");
  const size_t ticks = first != none && line_[first] == '`' ? runAt(line_, first) : 0;
  const bool mayBeFence = first == none || ticks >= 3 || first + ticks == line_.size();
  if (!lineEnds && mayBeFence) return "";
  std::string out;
  if (ticks >= std::max<size_t>(3, fence_) && line_.find('`', first + ticks) == none) {
    fence_ = fence_ == 0 ? ticks : 0;
    out = styled(line_, faint);
  } else if (fence_ > 0) {
    out = styled(std::string_view(line_).substr(shown_), code);
    shown_ = line_.size();
  } else {
    shown_ = renderSpans(line_, shown_, lineEnds, "", out);
  }
  if (lineEnds) {
    line_.clear();
    shown_ = 0;
  }
  return out;
}

std::string TerminalText::push(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const char32_t character = takeCharacter(text);
    if (!isShown(character)) continue;
    if (readsMarkdown_ && character == '\n') {
      out += render(true) + '\n';
    } else {
      appendUtf8(readsMarkdown_ ? line_ : out, character);
    }
  }
  return out + render(false);
}

}  // namespace trestle::cli
