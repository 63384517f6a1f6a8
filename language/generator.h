// Writing text with a language model.
#pragma once

#include <deque>
#include <functional>

#include "language/language_model.h"
#include "language/sampling.h"

namespace trestle {

class Streams;

struct Completion {
  enum class End : uint8_t {
    stop,       ///< At a stop token or a stop string.
    length,     ///< After Request::maxTokens.
    context,    ///< The context is full.
    cancelled,  ///< By Request::onText.
  };

  /// Valid UTF-8, without the prompt and without what stopped it.
  std::string text;
  /// Without the prompt, but with what stopped it.
  Tokens tokens;
  End end = End::length;
  /// How many tokens of the prompt were in the cache, and so were not computed.
  int64_t cachedTokens = 0;
};

std::string_view toString(Completion::End end);

struct Request {
  Tokens prompt;
  int64_t maxTokens = 256;
  Sampling sampling;
  /// By default LanguageModel::endTokens.
  std::optional<Tokens> stopTokens;
  std::vector<std::string> stopStrings;
  /// After each token, gets the text that is now certain: whole characters, or none. False cancels the
  /// request.
  std::function<bool(std::string_view)> onText;
  /// Before each token, gets the model's scores for it. The device then waits for the host every time.
  std::function<void(std::span<const float>)> onScores;
};

struct GeneratorOptions {
  /// How many requests run at once. Others wait for one of them to end.
  int64_t streams = 1;
  /// The tokens that the cache holds for each; by default the model's context, which is also the most.
  std::optional<int64_t> context;
  /// Whether a request takes the pages of others, running or ended, that start with the same tokens. The
  /// weights must then not change.
  bool reusesPrefixes = false;
};

/// A `context` that is enough for one request, since a model's whole context may take tens of gigabytes. A
/// power of two, so that runs of about one length find the same kernels in a device's cache.
int64_t capacityFor(const LanguageModel& language, int64_t promptTokens, int64_t maxTokens);

/// It shares the model's weights and its thread, and sees any change to them from the next request on.
/// A callback may submit requests, but not generate or advance.
class TextGenerator {
 public:
  /// Totals. The times leave out `setupSeconds`, which went into plans.
  struct Stats {
    int64_t promptTokens = 0;
    double promptSeconds = 0;
    int64_t tokens = 0;
    double seconds = 0;
    double setupSeconds = 0;
  };

  explicit TextGenerator(const LanguageModel& language, const GeneratorOptions& options = {});
  TextGenerator(const TextGenerator&) = delete;
  TextGenerator& operator=(const TextGenerator&) = delete;
  ~TextGenerator();

  Completion generate(Request request);
  /// In the order of the requests. If one is not valid, none is run.
  std::vector<Completion> generateAll(std::vector<Request> requests);

  /// Queues a request, which may join others that are under way. Throws InputError if it is not valid.
  void submit(Request request, std::function<void(Completion)> done);
  /// Starts what there is room for, and adds a token or a few to all that run. Returns whether any are left.
  /// If it throws, all requests are dropped.
  bool advance();

  /// Throws InputError if it is not valid. Any thread may call this.
  void check(const Request& request) const;
  const Stats& stats() const { return stats_; }

 private:
  class Job;

  void admit();
  void extend();

  LanguageModel language_;
  int64_t context_;
  /// By slot; null where it is free.
  std::vector<std::unique_ptr<Job>> running_;
  std::deque<std::unique_ptr<Job>> waiting_;
  std::unique_ptr<Streams> streams_;
  Stats stats_;
  bool advancing_ = false;
};

}  // namespace trestle
