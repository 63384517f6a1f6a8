#include "data/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "graph/error.h"

namespace trestle {
namespace {

std::string describe(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

std::string translate(const std::string& regex) {
  std::string out;
  for (size_t at = 0; at < regex.size(); ++at) {
    const std::string_view two = std::string_view(regex).substr(at, 2);
    const bool repeatsCount = two == "}+" && at > 0 && regex[at - 1] >= '0' && regex[at - 1] <= '9';
    if (two == R"(\h)" || two == R"(\H)" || two == R"(\C)" || two == R"(\K)" || two == "&&" || repeatsCount)
      throw InputError("'{}' in the pattern '{}' is not supported", two, regex);
    if (two[0] != '\\') {
      out += two[0];
      continue;
    }
    // PCRE2's own \s also takes U+180E.
    const bool isSpace = two == R"(\s)" || two == R"(\S)";
    out += isSpace ? fmt::format(R"(\{}{{White_Space}})", two[1] == 's' ? 'p' : 'P') : std::string(two);
    ++at;
  }
  return out;
}

std::shared_ptr<pcre2_code> compile(const std::string& regex) {
  const std::string own = translate(regex);
  int failure = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(own.data()), own.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &failure, &offset, nullptr);
  if (code == nullptr) throw InputError("the pattern '{}' is not valid: {}", regex, describe(failure));
  return {code, pcre2_code_free};
}

/// Errs towards yes. PCRE2 does not count `^` as looking back.
bool looksBack(const std::string& regex, const pcre2_code* code) {
  uint32_t farthest = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MAXLOOKBEHIND, &farthest);
  for (size_t at = 0; at < regex.size(); ++at) {
    const bool negates = at > 0 && regex[at - 1] == '[' && (at == 1 || regex[at - 2] != '\\');
    if (regex[at] == '^' && !negates) return true;
  }
  return farthest > 0;
}

pcre2_match_data* newMatch() {
  pcre2_match_data* match = pcre2_match_data_create(1, nullptr);
  if (match == nullptr) throw std::bad_alloc();
  return match;
}

}  // namespace

Pattern::Pattern(const std::string& regex)
    : code_(compile(regex)),
      isMachineCode_(pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD) == 0),
      looksBack_(looksBack(regex, code_.get())),
      match_(newMatch()) {}

Pattern::Pattern(const Pattern& other)
    : code_(other.code_),
      isMachineCode_(other.isMachineCode_),
      looksBack_(other.looksBack_),
      match_(newMatch()) {}

Pattern::~Pattern() { pcre2_match_data_free(match_); }

// A hard partial match gives up as soon as it would look past the end.
size_t Pattern::settledBy(std::string_view opening) {
  if (looksBack_ || static_cast<unsigned char>(opening.back()) > 127) return 0;
  const int status = (isMachineCode_ ? pcre2_jit_match : pcre2_match)(
      code_.get(), reinterpret_cast<PCRE2_SPTR>(opening.data()), opening.size(), 0,
      PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY_ATSTART | PCRE2_PARTIAL_HARD, match_, nullptr);
  const size_t* ends = pcre2_get_ovector_pointer(match_);
  return status >= 0 && ends[0] == 0 && ends[1] < opening.size() ? ends[1] : 0;
}

std::pair<size_t, size_t> Pattern::find(std::string_view text, size_t from) {
  const int status = (isMachineCode_ ? pcre2_jit_match : pcre2_match)(
      code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
      PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY_ATSTART, match_, nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return {text.size(), text.size()};
  if (status < 0) throw InputError("the tokenizer's pattern fails on this text: {}", describe(status));
  const size_t* ends = pcre2_get_ovector_pointer(match_);
  return {ends[0], ends[1]};
}

}  // namespace trestle
