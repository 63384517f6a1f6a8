#include "language/service.h"

#include <utility>

#include "graph/error.h"

namespace trestle {

struct GenerationService::Job {
  Request request;
  Ticket::News news;
  std::optional<std::string> failure;
  bool cancelled = false;
  std::condition_variable changed;
};

GenerationService::Ticket::~Ticket() {
  const std::scoped_lock lock(service_.mutex_);
  job_->cancelled = true;
  std::erase(service_.waiting_, job_);
}

GenerationService::Ticket::News GenerationService::Ticket::wait(std::chrono::milliseconds patience) {
  std::unique_lock lock(service_.mutex_);
  job_->changed.wait_for(lock, patience,
                         [&] { return !job_->news.text.empty() || job_->news.completion || job_->failure; });
  if (job_->failure) throw Error("{}", *job_->failure);
  return std::exchange(job_->news, {});
}

GenerationService::GenerationService(const LanguageModel& language, const GeneratorOptions& options,
                                     int64_t queue)
    : generator_(language, options), streams_(options.streams), capacity_(options.streams + queue) {
  if (queue < 0) throw InputError("a queue cannot hold {} requests", queue);
  // The weights and the cache take their memory now, and a model that cannot run says so.
  generator_.generate({.prompt = {0}, .maxTokens = 1});
}

std::shared_ptr<GenerationService::Ticket> GenerationService::submit(Request request, bool isStreamed) {
  generator_.check(request);
  const auto job = std::make_shared<Job>();
  job->request = std::move(request);
  job->request.onText = [this, &own = *job, isStreamed](std::string_view text) {
    const std::scoped_lock lock(mutex_);
    if (isStreamed && !text.empty()) {
      own.news.text += text;
      own.changed.notify_one();
    }
    return !own.cancelled;
  };
  auto ticket = std::make_shared<Ticket>(*this, job);
  const std::scoped_lock lock(mutex_);
  if (closed_ || running_.size() + waiting_.size() >= capacity_) return nullptr;
  waiting_.push_back(job);
  wanted_.notify_one();
  return ticket;
}

GenerationService::Load GenerationService::load() {
  const std::scoped_lock lock(mutex_);
  return {std::ssize(running_), std::ssize(waiting_)};
}

bool GenerationService::admit() {
  std::unique_lock lock(mutex_);
  wanted_.wait(lock, [&] { return closed_ || !running_.empty() || !waiting_.empty(); });
  while (running_.size() < streams_ && !waiting_.empty()) {
    const std::shared_ptr<Job> job = running_.emplace_back(waiting_.front());
    waiting_.pop_front();
    generator_.submit(std::move(job->request), [this, job](Completion completion) {
      const std::scoped_lock ending(mutex_);
      job->news.completion = std::move(completion);
      job->changed.notify_one();
      std::erase(running_, job);
    });
  }
  return !running_.empty();
}

void GenerationService::run() {
  while (admit()) {
    try {
      generator_.advance();
    } catch (const std::exception& problem) {
      const std::scoped_lock lock(mutex_);
      for (const std::shared_ptr<Job>& job : std::exchange(running_, {})) {
        job->failure = problem.what();
        job->changed.notify_one();
      }
    }
  }
}

void GenerationService::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  wanted_.notify_one();
}

}  // namespace trestle
