#include "language/generator.h"

#include "formats/utf8.h"
#include "language/streams.h"
#include "model/model.h"

namespace trestle {
namespace {

constexpr int64_t mostStreams = 65536;

size_t slotCount(int64_t streams) {
  if (streams < 1 || streams > mostStreams)
    throw InputError("a generator has from 1 to {} streams, not {}", mostStreams, streams);
  return streams;
}

/// How long the action takes, less any setup.
template <class Action>
double secondsOf(const Streams& streams, const Action& action) {
  const auto began = std::chrono::steady_clock::now() - streams.setupTime();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - streams.setupTime() - began)
      .count();
}

}  // namespace

/// A request under way.
class TextGenerator::Job {
 public:
  Job(Request given, std::function<void(Completion)> done, const LanguageModel& language, int64_t context)
      : request(std::move(given)),
        sequence(request.prompt),
        room_(std::min(request.maxTokens, context + 1 - std::ssize(sequence))),
        stopTokens_(request.stopTokens.value_or(language.endTokens())),
        done_(std::move(done)),
        decoder_(language.tokenizer()) {}

  int64_t tokensLeft() const { return room_ - std::ssize(completion_.tokens); }

  /// Returns whether the request goes on.
  bool add(TokenId token) {
    using End = Completion::End;
    if (token < 0)
      throw Error("the model's scores are NaN or infinite; look at its weights, or try another precision");
    sequence.push_back(token);
    completion_.tokens.push_back(token);
    std::optional<End> end;
    if (std::ranges::count(stopTokens_, token) > 0) {
      end = End::stop;
    } else {
      pending_ += decoder_.push(token);
      if (tokensLeft() == 0) end = room_ == request.maxTokens ? End::length : End::context;
    }
    if (end) pending_ += decoder_.finish();
    if (cutAtStopString()) end = End::stop;

    const size_t certain = end ? pending_.size() : firstDoubtful();
    completion_.text.append(pending_, 0, certain);
    if (request.onText && !request.onText(std::string_view(pending_).substr(0, certain)) && !end)
      end = End::cancelled;
    pending_.erase(0, certain);
    if (!end) return true;
    completion_.end = *end;
    completion_.cachedTokens = cachedTokens;
    if (done_) done_(std::move(completion_));
    return false;
  }

  const Request request;
  Tokens sequence;
  int64_t cachedTokens = 0;

 private:
  bool cutAtStopString() {
    size_t first = std::string::npos;
    for (const std::string& stop : request.stopStrings) first = std::min(first, pending_.find(stop));
    if (first != std::string::npos) pending_.resize(first);
    return first != std::string::npos;
  }

  /// Where the pending text may be starting a stop string.
  size_t firstDoubtful() const {
    std::string_view rest = pending_;
    const auto startsWithRest = [&](const std::string& stop) { return stop.starts_with(rest); };
    while (!rest.empty() && std::ranges::none_of(request.stopStrings, startsWithRest)) rest.remove_prefix(1);
    return pending_.size() - rest.size();
  }

  int64_t room_;
  Tokens stopTokens_;
  std::function<void(Completion)> done_;
  Tokenizer::Decoder decoder_;
  Completion completion_;
  /// Decoded, but not yet given out.
  std::string pending_;
};

std::string_view toString(Completion::End end) {
  constexpr std::array names{"stop", "length", "context", "cancelled"};
  return names.at(static_cast<size_t>(end));
}

int64_t capacityFor(const LanguageModel& language, int64_t promptTokens, int64_t maxTokens) {
  const uint64_t needed = promptTokens + std::clamp<int64_t>(maxTokens, 1, language.context());
  return std::min<int64_t>(std::bit_ceil(needed), language.context());
}

TextGenerator::TextGenerator(const LanguageModel& language, const GeneratorOptions& options)
    : language_(language),
      context_(options.context.value_or(language.context())),
      running_(slotCount(options.streams)) {
  if (context_ < 1 || context_ > language.context())
    throw InputError("the context must be from 1 to the model's {} tokens, not {}", language.context(),
                     context_);
  streams_ = std::make_unique<Streams>(language, options.streams, context_, options.reusesPrefixes);
}

TextGenerator::~TextGenerator() = default;

void TextGenerator::check(const Request& request) const {
  request.sampling.check();
  if (request.maxTokens < 1)
    throw InputError("at least 1 token must be asked for, not {}", request.maxTokens);
  if (request.prompt.empty()) throw InputError("the prompt is empty, so the model has nothing to go on from");
  if (std::ssize(request.prompt) > context_)
    throw InputError("the prompt has {} tokens, and the context holds {}; shorten it", request.prompt.size(),
                     context_);
  for (const TokenId id : request.prompt) {
    if (id < 0 || id >= language_.tokenizer().size())
      throw InputError("the prompt has the id {}, and the tokenizer's are from 0 to {}", id,
                       language_.tokenizer().size() - 1);
  }
  for (const std::string& stop : request.stopStrings) {
    if (stop.empty() || validUtf8Start(stop) != stop)
      throw InputError("a stop string must be UTF-8 text, and not empty");
  }
}

void TextGenerator::submit(Request request, std::function<void(Completion)> done) {
  check(request);
  waiting_.push_back(std::make_unique<Job>(std::move(request), std::move(done), language_, context_));
}

void TextGenerator::admit() {
  std::vector<Streams::Row> rows;
  for (int64_t slot = 0; slot < std::ssize(running_) && !waiting_.empty(); ++slot) {
    if (running_[slot]) continue;
    const Job& job = *(running_[slot] = std::move(waiting_.front()));
    waiting_.pop_front();
    rows.push_back({slot, job.sequence});
    stats_.promptTokens += std::ssize(job.sequence);
  }
  if (rows.empty()) return;
  language_.model().exchangeWeights();
  std::vector<int64_t> cached;
  stats_.promptSeconds += secondsOf(*streams_, [&] { cached = streams_->fill(rows); });
  for (size_t i = 0; i < rows.size(); ++i) running_[rows[i].slot]->cachedTokens = cached[i];
}

void TextGenerator::extend() {
  std::vector<Streams::Row> rows;
  int64_t steps = streams_->burst();
  bool withScores = false;
  for (int64_t slot = 0; slot < std::ssize(running_); ++slot) {
    if (!running_[slot]) continue;
    const Job& job = *running_[slot];
    rows.push_back({slot, job.sequence, job.request.sampling});
    withScores = withScores || job.request.onScores;
    steps = withScores ? 1 : std::min(steps, job.tokensLeft());
  }
  if (rows.empty()) return;
  Streams::Extension extension;
  stats_.seconds += secondsOf(*streams_, [&] { extension = streams_->extend(rows, steps, withScores); });
  const size_t vocabulary = language_.tokenizer().size();
  for (size_t i = 0; i < rows.size(); ++i) {
    std::unique_ptr<Job>& job = running_[rows[i].slot];
    if (job->request.onScores)
      job->request.onScores(std::span(extension.scores).subspan(i * vocabulary, vocabulary));
    for (int64_t step = 0; step < steps && job; ++step) {
      ++stats_.tokens;
      if (!job->add(extension.tokens[(i * steps) + step])) job.reset();
    }
    if (!job) streams_->release(rows[i].slot);
  }
}

bool TextGenerator::advance() {
  if (std::exchange(advancing_, true)) throw InputError("a generator cannot be run from its own callback");
  try {
    admit();
    extend();
  } catch (...) {
    advancing_ = false;
    waiting_.clear();
    std::ranges::fill(running_, nullptr);
    throw;
  }
  advancing_ = false;
  stats_.setupSeconds = streams_->setupTime().count();
  return !waiting_.empty() ||
         std::ranges::count(running_, nullptr, &std::unique_ptr<Job>::get) < std::ssize(running_);
}

std::vector<Completion> TextGenerator::generateAll(std::vector<Request> requests) {
  for (const Request& request : requests) check(request);
  const auto completions = std::make_shared<std::vector<Completion>>(requests.size());
  for (size_t i = 0; i < requests.size(); ++i)
    submit(std::move(requests[i]),
           [completions, i](Completion completion) { (*completions)[i] = std::move(completion); });
  while (advance()) continue;
  return std::move(*completions);
}

Completion TextGenerator::generate(Request request) {
  return std::move(generateAll({std::move(request)})[0]);
}

}  // namespace trestle
