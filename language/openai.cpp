#include "language/openai.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>

#include "formats/json_limits.h"

namespace trestle::openai {
namespace {

using Json = nlohmann::json;

constexpr size_t mostStops = 16;
constexpr size_t longestStop = 256;

std::string print(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }
std::string event(const std::string& data) { return "data: " + data + "\n\n"; }
Json orNull(const std::string& text) { return text.empty() ? Json() : Json(text); }
bool has(const Json& object, const std::string& name) {
  return object.contains(name) && !object[name].is_null();
}

Problem invalid(const std::string& name, std::string_view expected) {
  return {400, fmt::format("'{}' must be {}", name, expected), name, "invalid_value"};
}

Problem unsupported(const std::string& name, std::string_view unless = "") {
  return {400, fmt::format("'{:.100}' is not supported{}", name, unless), name.substr(0, 100),
          "unsupported_parameter"};
}

const std::string& textOf(const std::string& name, const Json& value) {
  if (!value.is_string()) throw invalid(name, "a string");
  return value.get_ref<const std::string&>();
}

bool flagOf(const std::string& name, const Json& value) {
  if (!value.is_boolean()) throw invalid(name, "true or false");
  return value.get<bool>();
}

double numberOf(const std::string& name, const Json& value) {
  if (!value.is_number()) throw invalid(name, "a number");
  return value.get<double>();
}

int64_t integerOf(const std::string& name, const Json& value, int64_t least, int64_t most = INT64_MAX) {
  const bool fits =
      value.is_number_unsigned() ? value.get<uint64_t>() <= INT64_MAX : value.is_number_integer();
  if (!fits || value.get<int64_t>() < least || value.get<int64_t>() > most)
    throw invalid(name, fmt::format("a whole number from {} to {}", least, most));
  return value.get<int64_t>();
}

/// Throws unless the answer is the same without this parameter.
void expectNoEffect(const std::string& name, const Json& value) {
  // With the values that ask for nothing; with none, any will do.
  static const Json harmless = Json::parse(R"({
    "metadata": [], "parallel_tool_calls": [], "prompt_cache_key": [], "safety_identifier": [],
    "service_tier": [], "store": [], "user": [],
    "best_of": [1], "echo": [false], "frequency_penalty": [0], "logit_bias": [{}], "logprobs": [false],
    "modalities": [["text"]], "n": [1], "presence_penalty": [0], "response_format": [{"type": "text"}],
    "suffix": [""], "tool_choice": ["none", "auto"], "tools": [[]], "top_logprobs": [0]})");
  if (!harmless.contains(name)) throw unsupported(name);
  const Json& values = harmless[name];
  if (!values.empty() && std::find(values.begin(), values.end(), value) == values.end())
    throw unsupported(name, "; leave it out, or give " + print(values[0]));
}

std::string contentOf(const std::string& name, const Json& content) {
  if (!content.is_array()) return textOf(name, content);
  std::vector<std::string> texts;
  for (const Json& part : content) {
    if (!part.contains("type") || part["type"] != "text" || !part.contains("text"))
      throw invalid(name, "a string, or parts of the type 'text'");
    texts.push_back(textOf(name, part["text"]));
  }
  return join(texts, "\n");
}

std::vector<Message> messagesOf(const Json& list) {
  if (!list.is_array() || list.empty()) throw invalid("messages", "a list of one or more messages");
  std::vector<Message> messages;
  for (const Json& message : list) {
    const std::string name = fmt::format("messages[{}]", messages.size());
    if (!message.is_object()) throw invalid(name, "an object");
    for (const auto& [key, value] : message.items()) {
      if (key != "role" && key != "content" && !value.empty()) throw unsupported(name + "." + key);
    }
    if (!message.contains("role") || !message.contains("content"))
      throw invalid(name, "an object with a role and a content");
    const std::string& role = textOf(name + ".role", message["role"]);
    messages.push_back(
        {role == "developer" ? "system" : role, contentOf(name + ".content", message["content"])});
  }
  return messages;
}

Tokens promptOf(const Json& given, const LanguageModel& language) {
  const Json& prompt = given.is_array() && given.size() == 1 && !given[0].is_number() ? given[0] : given;
  if (prompt.is_string()) return language.prompt(textOf("prompt", prompt));
  if (!prompt.is_array() || prompt.empty() || !prompt[0].is_number())
    throw invalid("prompt", "one string, or one list of token ids");
  Tokens tokens;
  for (const Json& id : prompt) tokens.push_back(integerOf("prompt", id, 0, language.tokenizer().size() - 1));
  return tokens;
}

std::vector<std::string> stopsOf(const Json& value) {
  std::vector<std::string> stops;
  if (value.is_object()) throw invalid("stop", "a string or a list of strings");
  for (const Json& stop : value) {  // A string is a range of itself.
    stops.push_back(textOf("stop", stop));
    if (stops.size() > mostStops || stops.back().empty() || stops.back().size() > longestStop)
      throw invalid("stop", fmt::format("up to {} strings of 1 to {} bytes", mostStops, longestStop));
  }
  return stops;
}

Json objectOf(std::string_view body) {
  try {
    Json object = Json::parse(withinJsonLimits(body));
    if (!object.is_object()) throw Problem(400, "the body must be a JSON object");
    return object;
  } catch (const Json::exception& problem) {
    throw Problem(400, fmt::format("the body is not JSON: {:.300}", problem.what()));
  } catch (const InputError& problem) {
    throw Problem(400, fmt::format("the body is refused: {}", problem.what()));
  }
}

Json describe(const ServedModel& model) {
  return {{"id", model.name},
          {"object", "model"},
          {"created", model.created},
          {"owned_by", "trestle"},
          {"max_model_len", model.context}};
}

const char* finishReason(const Completion& completion) {
  return completion.end == Completion::End::stop ? "stop" : "length";
}

}  // namespace

std::string Problem::json() const {
  const char* type = status == 429 ? "rate_limit_error" : "invalid_request_error";
  return print({{"error",
                 {{"message", what()},
                  {"type", status >= 500 ? "server_error" : type},
                  {"param", orNull(parameter)},
                  {"code", orNull(code)}}}});
}

void ServedModel::expect(const std::string& asked) const {
  if (asked != name)
    throw Problem(404, fmt::format("there is no model '{:.100}'; this server has '{}'", asked, name), "model",
                  "model_not_found");
}

std::string ServedModel::json() const { return print(describe(*this)); }

std::string ServedModel::listJson() const {
  return print({{"object", "list"}, {"data", Json::array({describe(*this)})}});
}

class Call::Reader {
 public:
  static void read(Call& call, const ServedModel& model, const std::string& name, const Json& value) {
    Request& request = call.request_;
    if (name == "model") {
      model.expect(textOf(name, value));
    } else if (name == "messages" && call.isChat_) {
      request.prompt = model.language.chatPrompt(messagesOf(value));
    } else if (name == "prompt" && !call.isChat_) {
      request.prompt = promptOf(value, model.language);
    } else if (name == "max_tokens" || name == "max_completion_tokens") {
      request.maxTokens = std::min(request.maxTokens, integerOf(name, value, 1));
    } else if (name == "temperature") {
      request.sampling.temperature = numberOf(name, value);
    } else if (name == "top_p") {
      request.sampling.topP = numberOf(name, value);
    } else if (name == "top_k") {
      request.sampling.topK = integerOf(name, value, 0);
    } else if (name == "repetition_penalty") {
      request.sampling.repetitionPenalty = numberOf(name, value);
    } else if (name == "seed") {
      request.sampling.seed = integerOf(name, value, INT64_MIN);
    } else if (name == "stop") {
      request.stopStrings = stopsOf(value);
    } else if (name == "ignore_eos") {
      if (flagOf(name, value)) request.stopTokens.emplace();
    } else if (name == "stream") {
      call.isStreamed_ = flagOf(name, value);
    } else if (name == "stream_options") {
      if (!value.is_object()) throw invalid(name, "an object");
      call.streamsUsage_ =
          has(value, "include_usage") && flagOf(name + ".include_usage", value["include_usage"]);
    } else {
      expectNoEffect(name, value);
    }
    request.sampling.check();
  }
};

class Call::Writer {
 public:
  /// `content` has the choice's text in the form that the endpoint gives it, or is null for no choice.
  static Json object(const Call& call, Json content, const Json& reason = {}) {
    const char* chat = call.isStreamed_ ? "chat.completion.chunk" : "chat.completion";
    Json whole{{"id", call.id_},
               {"object", call.isChat_ ? chat : "text_completion"},
               {"created", call.created_},
               {"model", call.model_},
               {"choices", Json::array()}};
    if (call.streamsUsage_) whole["usage"] = nullptr;
    if (content.is_null()) return whole;
    content.update({{"index", 0}, {"logprobs", nullptr}, {"finish_reason", reason}});
    whole["choices"].push_back(std::move(content));
    return whole;
  }

  static std::string withUsage(const Call& call, Json whole, const Completion& completion) {
    const size_t prompt = call.request_.prompt.size();
    whole["usage"] = {{"prompt_tokens", prompt},
                      {"completion_tokens", completion.tokens.size()},
                      {"total_tokens", prompt + completion.tokens.size()},
                      {"prompt_tokens_details", {{"cached_tokens", completion.cachedTokens}}}};
    return print(whole);
  }
};

Call::Call(const ServedModel& model, bool isChat, std::string_view body)
    : isChat_(isChat), model_(model.name), created_(std::time(nullptr)) {
  std::random_device random;
  id_ = fmt::format("{}-{:08x}{:08x}{:08x}", isChat ? "chatcmpl" : "cmpl", random(), random(), random());
  request_.sampling.seed = random();
  request_.maxTokens = INT64_MAX;
  const Json object = objectOf(body);
  for (const auto& [name, value] : object.items()) {
    try {
      if (!value.is_null()) Reader::read(*this, model, name, value);
    } catch (const InputError& problem) {
      throw Problem(400, fmt::format("{:.300}", problem.what()), name, "invalid_value");
    }
  }
  const std::string source = isChat ? "messages" : "prompt";
  if (!has(object, source))
    throw Problem(400, fmt::format("'{}' is missing", source), source, "missing_required_parameter");
  if (std::ssize(request_.prompt) > model.context) {
    throw Problem(400,
                  fmt::format("the prompt has {} tokens, and the context holds {}; shorten it",
                              request_.prompt.size(), model.context),
                  source, "context_length_exceeded");
  }
  // The API's default, for this endpoint alone.
  if (!isChat && !has(object, "max_tokens") && !has(object, "max_completion_tokens")) request_.maxTokens = 16;
}

std::string Call::answer(const Completion& completion) const {
  const Json content =
      isChat_ ? Json{{"message", {{"role", "assistant"}, {"content", completion.text}, {"refusal", nullptr}}}}
              : Json{{"text", completion.text}};
  return Writer::withUsage(*this, Writer::object(*this, content, finishReason(completion)), completion);
}

std::string Call::opening() const {
  return isChat_ ? event(print(Writer::object(*this, {{"delta", {{"role", "assistant"}, {"content", ""}}}})))
                 : "";
}

std::string Call::more(const std::string& text) const {
  if (text.empty()) return "";
  return event(
      print(Writer::object(*this, isChat_ ? Json{{"delta", {{"content", text}}}} : Json{{"text", text}})));
}

std::string Call::closing(const Completion& completion) const {
  const Json nothing = isChat_ ? Json{{"delta", Json::object()}} : Json{{"text", ""}};
  std::string events = event(print(Writer::object(*this, nothing, finishReason(completion))));
  if (streamsUsage_) events += event(Writer::withUsage(*this, Writer::object(*this, {}), completion));
  return events + event("[DONE]");
}

std::string Call::closing(const Problem& problem) { return event(problem.json()); }

}  // namespace trestle::openai
