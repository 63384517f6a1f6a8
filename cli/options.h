#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "language/sampling.h"

namespace trestle::cli {

struct TokenizeOptions {
  std::string tokenizer;
  std::vector<std::string> files;
  std::optional<std::string> text;
  int64_t size = 8192;
  std::vector<std::string> specials;
  std::string pattern;
  std::string field = "text";
  bool readsSpecials = false;
  bool counts = false;
};

struct GenerateOptions {
  std::string prompt;
  std::string promptFile;
  std::string tokenizer;
  bool chats = false;
  std::optional<std::string> system;
  int64_t maxTokens = 256;
  Sampling sampling;
  std::vector<std::string> stopStrings;
  bool ignoresEnd = false;
};

struct ServeOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::optional<std::string> key;
  std::string name;
  int64_t streams = 4;
  int64_t queue = 128;
  std::optional<int64_t> context;
};

struct PruneOptions {
  std::optional<double> channels;
  std::optional<double> magnitude;
  std::optional<int64_t> epochs;
  std::vector<std::string> spared;
};

struct QuantizeOptions {
  std::vector<std::string> types;
  std::vector<std::string> spared;
  std::string activations;
  std::string per;
  int64_t samples = 0;
  int64_t epochs = 0;
};

/// The command line. Text that is empty was not given.
struct Options {
  std::string program;
  std::string model;
  std::string weights;
  std::vector<std::string> renames;
  std::string layout;
  bool partial = false;
  bool listsWeights = false;
  bool forTorch = false;
  std::string save;
  std::string converted;
  std::string tensorType;
  std::string log;
  std::string data;
  std::string labels;
  std::string starter = "model.ini";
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
  TokenizeOptions tokenize;
  GenerateOptions generate;
  ServeOptions serve;
  PruneOptions prune;
  QuantizeOptions quantize;
};

void newModel(const Options& options);
void train(const Options& options);
void eval(const Options& options);
void predict(const Options& options);
void generate(const Options& options);
void chat(const Options& options);
void serve(const Options& options);
void convertModel(const Options& options);
void prune(const Options& options);
void quantize(const Options& options);
void summary(const Options& options);
void bench(const Options& options);
void engines(const Options& options);
void checkEngine(const Options& options);
void keys(const Options& options);
void trainTokenizer(const Options& options);
void encodeText(const Options& options);
void decodeIds(const Options& options);

}  // namespace trestle::cli
