// A client's socket, with bounds on what it may send and on how long it may take.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>

namespace trestle::cli {

class Connection {
 public:
  explicit Connection(int socket) : socket_(socket) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  /// From now on `read` fails after that many bytes, or that long.
  void allow(int64_t bytes, std::chrono::seconds time);
  /// Each returns how many bytes it moved, or -1.
  int64_t read(std::span<char> bytes);
  int64_t write(std::span<const char> bytes) const;

  /// Whether `read` failed for the bytes, or for the time.
  bool sentTooMuch() const { return allowed_ <= 0; }
  bool isLate() const { return std::chrono::steady_clock::now() >= deadline_; }
  bool hasLeft() const;
  int socket() const { return socket_; }

 private:
  /// As `recv`, into the buffer and by the deadline.
  int64_t receive();

  int socket_;
  int64_t allowed_ = 0;
  std::chrono::steady_clock::time_point deadline_;
  std::array<char, 16384> buffer_{};
  std::span<char> unread_;
};

}  // namespace trestle::cli
