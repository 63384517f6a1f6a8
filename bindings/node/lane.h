// Long calls, off the event loop. Each model has a thread of its own: libuv's few are needed for files, and
// the cpu engine keeps its helpers by calling thread.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "bindings/common/operation.h"

namespace trestle::bindings {

/// A thread that makes calls in the order that they come.
class Lane {
 public:
  struct News {
    int64_t job;
    /// The number of the callback that the value is for; none if it is the job's result.
    std::optional<int64_t> callback;
    Value value;
    std::exception_ptr problem;
  };

  /// `post` is called in the lane's thread, or in one that cancels.
  explicit Lane(std::function<void(News)> post) : post_(std::move(post)), thread_([this] { serve(false); }) {}
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() { close(); }

  /// One that comes from a callback runs while the call that made that callback waits.
  void submit(int64_t job, const Operation& operation, List arguments, bool fromCallback) {
    change([&] { jobs_.emplace_back(job, &operation, std::move(arguments), fromCallback); });
  }

  /// Posts its arguments, and waits for `answer`.
  Callback callback(int64_t job, int64_t number) {
    return [this, job, number](const List& arguments) {
      post_({job, number, arguments});
      return serve(true);
    };
  }
  void answer(bool goesOn) {
    change([&] { answer_ = goesOn; });
  }

  /// One that has not started ends at once, and does not wait for its turn.
  void cancel(int64_t number) {
    change([&] {
      const auto job = std::ranges::find(jobs_, number, &Job::number);
      if (job == jobs_.end()) return;
      job->isCancelled = true;
      if (job->isStarted) return;
      jobs_.erase(job);
      post_({.job = number, .problem = std::make_exception_ptr(Cancelled())});
    });
  }

  /// Cancels all, and waits for what is running.
  void close() {
    change([&] { isClosed_ = true; });
    if (thread_.joinable()) thread_.join();
  }

 private:
  /// No Error, which the library might take for a failure to try again after.
  struct Cancelled : std::exception {};

  struct Job {
    int64_t number;
    const Operation* operation;
    List arguments;
    bool fromCallback;
    bool isStarted = false;
    bool isCancelled = false;
  };

  void change(const std::function<void()>& action) {
    const std::scoped_lock lock(mutex_);
    action();
    changed_.notify_one();
  }

  bool serve(bool inCallback) {
    std::unique_lock lock(mutex_);
    while (!isClosed_) {
      const auto job = std::ranges::find_if(
          jobs_, [&](const Job& each) { return !each.isStarted && (each.fromCallback || !inCallback); });
      if (job != jobs_.end()) {
        job->isStarted = true;
        lock.unlock();
        run(*job);
        lock.lock();
        jobs_.erase(job);
      } else if (inCallback && answer_) {
        return *std::exchange(answer_, std::nullopt);
      } else {
        changed_.wait(lock);
      }
    }
    return false;
  }

  void run(Job& job) {
    const Poll poll = [&] {
      const std::scoped_lock lock(mutex_);
      if (job.isCancelled || isClosed_) throw Cancelled();
    };
    News news{job.number};
    try {
      poll();
      news.value = job.operation->call(std::move(job.arguments), poll);
    } catch (...) {
      news.problem = std::current_exception();
    }
    post_(std::move(news));
  }

  std::function<void(News)> post_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> jobs_;
  std::optional<bool> answer_;
  bool isClosed_ = false;
  std::thread thread_;
};

}  // namespace trestle::bindings
