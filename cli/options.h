#pragma once

#include <string>
#include <vector>

namespace trestle::cli {

/// The command line. Text that is empty was not given.
struct Options {
  std::string program;
  std::string model;
  std::string weights;
  std::string save;
  std::string log;
  std::string trace;
  std::vector<std::string> inputs;
  std::vector<std::string> moreInputs;
  std::vector<std::string> outputs;
  int top = 3;
  bool confusion = false;
  std::string topic;
  std::string engine;
  std::string precision;
  std::string threads;
  std::string seed;
  std::vector<std::string> overrides;
  std::vector<std::string> plugins;
  double seconds = 1.4;
  bool json = false;
  bool resume = false;
  bool inference = false;
  bool profile = false;
  bool dot = false;
};

void train(const Options& options);
void eval(const Options& options);
void predict(const Options& options);
void summary(const Options& options);
void bench(const Options& options);
void engines(const Options& options);
void checkEngine(const Options& options);
void keys(const Options& options);

}  // namespace trestle::cli
