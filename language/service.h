// One generator for many threads.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "language/generator.h"

namespace trestle {

/// The model's thread calls `run`, and any others submit requests, which join the batch in their order.
class GenerationService {
  struct Job;

 public:
  /// A request that was accepted. Destroying it cancels the request. The service must outlive it.
  class Ticket {
   public:
    struct News {
      /// Since the last call, if the request is streamed.
      std::string text;
      std::optional<Completion> completion;
    };

    Ticket(GenerationService& service, std::shared_ptr<Job> job) : service_(service), job_(std::move(job)) {}
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    /// Waits that long at most for any. Throws Error if the generator failed.
    News wait(std::chrono::milliseconds patience);

   private:
    GenerationService& service_;
    std::shared_ptr<Job> job_;
  };
  struct Load {
    int64_t running;
    int64_t waiting;
  };

  /// `queue` requests may wait for a stream.
  GenerationService(const LanguageModel& language, const GeneratorOptions& options, int64_t queue);

  /// Null if the queue is full. Throws InputError if the request is not valid. Its `onText` is not used.
  std::shared_ptr<Ticket> submit(Request request, bool isStreamed);
  Load load();

  /// Returns once it is closed and no request is left. A failure ends the requests that run, and no others.
  void run();
  void close();

 private:
  /// Waits for work, and returns whether there is any.
  bool admit();

  TextGenerator generator_;
  size_t streams_;
  size_t capacity_;
  /// Guards what follows, and the jobs.
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::deque<std::shared_ptr<Job>> waiting_;
  std::vector<std::shared_ptr<Job>> running_;
  bool closed_ = false;
};

}  // namespace trestle
