#include "language/chat_template.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "data/hash.h"
#include "engine/system.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

constexpr std::string_view headerStartToken = "<|start_header_id|>";
constexpr std::string_view headerEndToken = "<|end_header_id|>";
constexpr std::string_view llamaTurnEndToken = "<|eot_id|>";

enum class Family : uint8_t { chatMl, llama3, llama31, llama32 };

/// By `fingerprint`. A template that differs in any other way may mean something else.
constexpr std::array<std::pair<uint64_t, Family>, 7> known{{
    {0xdb87ca98631234da, Family::chatMl},  // SmolLM2 and Qwen 2
    {0x855226ce910b5756, Family::chatMl},  // Qwen 2.5
    {0x30b4ac27609feb0c, Family::chatMl},  // Qwen 2.5 as first released
    {0x1613999a1ae466d1, Family::llama3},
    {0xd2ee2026e4d34f08, Family::llama3},  // Llama 3.1 as first released
    {0x23942fea652f8be8, Family::llama31},
    {0x3bcb7aec6dc533ea, Family::llama32},
}};

void replaceAll(std::string& text, std::string_view from, std::string_view to) {
  std::string result;
  size_t done = 0;
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, done)) {
    result.append(text, done, at - done).append(to);
    done = at + from.size();
  }
  text = result + text.substr(done);
}

/// The system turn that a ChatML template spells out for conversations that have none; empty if there is
/// none.
std::string defaultSystemOf(std::string_view jinja) {
  constexpr std::string_view start = "'<|im_start|>system\n";
  for (size_t at = jinja.find(start); at != std::string::npos; at = jinja.find(start, at + 1)) {
    const std::string_view rest = jinja.substr(at + start.size());
    const size_t end = rest.find_first_of("'\\<");
    if (end != std::string::npos && rest.substr(end).starts_with(turnEndToken))
      return std::string(rest.substr(0, end));
  }
  return "";
}

/// Models of one family differ in their default system turn, so that is left out.
uint64_t fingerprint(std::string jinja, const std::string& system) {
  if (!system.empty()) replaceAll(jinja, system, "@");
  if (jinja.ends_with('\n')) jinja.pop_back();
  uint64_t hash = 0;
  for (const unsigned char byte : jinja) hash = randomBits(hash, byte);
  return hash;
}

/// As Jinja's `trim`, which takes all of Unicode's white space.
std::string trimmed(const std::string& text) {
  constexpr std::u32string_view spaces =
      U"\t\n\v\f\r\x1c\x1d\x1e\x1f \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000";
  if (validUtf8Start(text) != text) throw InputError("a message must be UTF-8 text");
  std::optional<size_t> first;
  size_t end = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const char32_t character = takeCharacter(rest);
    if (spaces.find(character) != std::string::npos || (character >= 0x2000 && character <= 0x200a)) continue;
    first = first.value_or(at);
    end = text.size() - rest.size();
  }
  return first ? text.substr(*first, end - *first) : "";
}

/// Each call is a special token and all the text up to the next, which is how a tokenizer cuts the whole.
class Prompt {
 public:
  explicit Prompt(const Tokenizer& tokenizer) : tokenizer_(tokenizer), encoder_(tokenizer) {}

  void add(std::string_view special, std::string_view text = "") {
    const std::optional<TokenId> id = tokenizer_.find(special);
    if (!id)
      throw InputError("the model's chat template needs the token '{}', which the tokenizer lacks", special);
    tokens.push_back(*id);
    encoder_.append(text, tokens);
  }

  Tokens tokens;

 private:
  const Tokenizer& tokenizer_;
  Tokenizer::Encoder encoder_;
};

void writeChatMl(const std::vector<Message>& messages, Prompt& prompt) {
  for (const auto& [role, content] : messages) {
    prompt.add(turnStartToken, role + '\n' + content);
    prompt.add(turnEndToken, "\n");
  }
  prompt.add(turnStartToken, "assistant\n");
}

void writeLlama(Family family, const std::vector<Message>& messages, Prompt& prompt) {
  const auto begin = [&](const std::string& role, const std::string& content) {
    prompt.add(headerStartToken, role);
    prompt.add(headerEndToken, "\n\n" + content);
  };
  std::string preface;
  if (family != Family::llama3) {
    const std::tm today = os::localTime();
    preface = fmt::format("Cutting Knowledge Date: December 2023\nToday Date: {}\n\n",
                          family == Family::llama31 ? "26 Jul 2024" : fmt::format("{:%d %b %Y}", today));
  }
  for (const auto& [role, content] : messages) {
    begin(role, std::exchange(preface, "") + trimmed(content));
    prompt.add(llamaTurnEndToken);
  }
  begin("assistant", "");
}

}  // namespace

Tokenizer withControlsSpecial(const Tokenizer& tokenizer, const TextFormat& format) {
  const auto frames = std::to_array<std::string_view>(
      {turnStartToken, turnEndToken, headerStartToken, headerEndToken, llamaTurnEndToken, format.bosToken});
  const auto isUnmarked = [&](const TokenizerSpec::Added& token) {
    return !token.special && (std::ranges::count(format.endTokens, token.id) > 0 ||
                              (!format.chatTemplate.empty() && std::ranges::count(frames, token.text) > 0));
  };
  if (std::ranges::none_of(tokenizer.spec().added, isUnmarked)) return tokenizer;
  TokenizerSpec spec = tokenizer.spec();
  spec.bos = tokenizer.bos();  // Or else it would be the first that is special now.
  for (TokenizerSpec::Added& token : spec.added) token.special = token.special || isUnmarked(token);
  return Tokenizer(std::move(spec));
}

Tokens applyChatTemplate(const TextFormat& format, std::vector<Message> messages,
                         const Tokenizer& tokenizer) {
  // In a string of Jinja's, the two mean the same.
  std::string jinja = format.chatTemplate;
  replaceAll(jinja, "\\n", "\n");
  const std::string system = defaultSystemOf(jinja);
  const auto* const found =
      std::ranges::find(known, fingerprint(jinja, system), &std::pair<uint64_t, Family>::first);
  if (found == known.end()) {
    throw InputError(
        "the model's chat_template is not supported: only those of SmolLM2, Qwen 2 and 2.5, and Llama 3 to "
        "3.2 are; "
        "it can still go on with a plain prompt");
  }
  for (const Message& message : messages) {
    static const std::vector<std::string> roles{"system", "user", "assistant"};
    if (std::ranges::count(roles, message.role) == 0)
      throw InputError("the role '{}' is not supported with a chat template; {}", message.role,
                       suggest(message.role, roles));
  }
  const Family family = found->second;
  if (family != Family::llama3 && (messages.empty() || messages[0].role != "system"))
    messages.insert(messages.begin(), {"system", system});
  Prompt prompt(tokenizer);
  if (family == Family::chatMl) {
    writeChatMl(messages, prompt);
  } else {
    prompt.add(format.bosToken);
    writeLlama(family, messages, prompt);
  }
  return std::move(prompt.tokens);
}

}  // namespace trestle
