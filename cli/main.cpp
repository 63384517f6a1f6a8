// The arguments of the trestle command, and its exit status.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <iostream>

#include "cli/manual.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/engine.h"
#include "engine/ranks.h"
#include "graph/error.h"
#include "graph/version.h"
#include "model/quantize.h"

namespace trestle::cli {
namespace {

using Action = void (*)(const Options&);

Syntax syntaxOf(const CLI::App& app) {
  Syntax syntax{app.get_name(), app.get_description()};
  for (const CLI::Option* option : app.get_options()) {
    const bool takesValue = option->nonpositional() && option->get_expected_max() > 0;
    const std::string type = option->get_type_name();
    syntax.arguments.push_back({option->get_name(), takesValue ? type.substr(0, type.find(':')) : "",
                                option->get_description(), option->get_required()});
  }
  for (const CLI::App* inner : app.get_subcommands({})) {
    const Syntax part = syntaxOf(*inner);
    if (!part.name.empty()) syntax.commands.push_back(part);
    // The rest are groups of options.
    for (const Syntax::Argument& argument : part.arguments) {
      if (part.name.empty() && argument.name != "--help") syntax.arguments.push_back(argument);
    }
  }
  return syntax;
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "trestle " TRESTLE_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "Start with: trestle new YOUR_DATA && trestle train model.ini\n"
        "Exit status: 0, 2 for a bad argument or input file, 1 for any other failure.");

    addNew();

    CLI::App* command =
        withWeights(withModel("train", train, "Train a model, then test it if it has a test set"));
    command
        ->add_option("--save", options_.save,
                     "Write a checkpoint here after each epoch (.safetensors or .bin)")
        ->type_name("FILE");
    command->add_flag("--resume", options_.resume, "Go on from where the saved run stopped");
    command->add_option("--log", options_.log, "Write curves for TensorBoard into this folder")
        ->type_name("DIR");

    withWeights(withModel("eval", eval, "Print loss and accuracy on the test set, else the validation set"))
        ->add_flag("--confusion", options_.confusion, "Also count what each class was taken for");

    command = withWeights(withModel("predict", predict, "Run a model on images, a CSV file or .npy arrays"));
    command->add_option("--input", options_.inputs, "Images, a CSV file, or a .npy array for each input")
        ->type_name("FILE")
        ->allow_extra_args(false)
        ->required();
    command->add_option("FILES", options_.moreInputs, "More images, as in --input *.jpg")->type_name("");
    command->add_option("--output", options_.outputs, "Write results here instead; once for each last layer")
        ->type_name("Y.npy")
        ->allow_extra_args(false);
    command->add_option("--top", options_.top, "How many of the likeliest classes to print; 3 by default")
        ->type_name("N")
        ->check(CLI::Range(1, INT32_MAX).description(""));

    withModel("summary", summary, "Show each layer's shape, parameters and engine, and the planned memory")
        ->add_flag("--dot", options_.dot, "Print the graph for Graphviz instead, coloured by engine")
        ->excludes("--json");

    command = withModel("bench", bench, "Time a training step on random data");
    command->add_option("--seconds", options_.seconds, "Roughly how long to time for")
        ->type_name("S")
        ->check(CLI::Range(0.001, 3600.0));
    command->add_flag("--inference", options_.inference, "Time inference instead");
    command->add_flag("--profile", options_.profile, "List each kernel's time and the layers it came from");
    command->add_option("--trace", options_.trace, "Write those times as a timeline that Perfetto opens")
        ->type_name("FILE");

    addGenerate();
    addServe();
    addTokenize();

    command = withWeights(
        withModel("convert", convertModel,
                  "Write a model as a checkpoint, an ONNX or GGUF file, or a Hugging Face folder"));
    command
        ->add_option("--type", options_.tensorType,
                     "Of a GGUF file's matrices: F32, F16, BF16, Q8_0, Q6_K, Q5_0, Q4_K, Q4_1 or Q4_0")
        ->type_name("T");
    command->add_flag("--for-torch", options_.forTorch,
                      "Write only weights, with PyTorch's names and layouts");
    command
        ->add_option("OUT", options_.converted,
                     "A new .safetensors, .onnx or .gguf file, or else a new folder")
        ->type_name("")
        ->required();

    addPrune();
    addQuantize();

    withJson(add("engines", engines, "List the engines, and whether each can be used here"));

    command = add("check-engine", checkEngine, "Test an engine against the reference, and time its ops");
    command->add_option("NAME", options_.engine, "As `trestle engines` lists it")->type_name("")->required();
    command->add_option("--case", options_.topic, "Run just this case, or one variant of it")
        ->type_name("CASE[/VARIANT]");
    withJson(command);

    add("keys", keys, "Print the INI reference, or that of one section or type")
        ->add_option("NAME", options_.topic, "Such as model, conv2d or adam");

    addManual();
  }

  int run(int argc, char** argv) {
    options_.program = argc > 0 ? argv[0] : "trestle";
    if (argc > 1 && argv[1] == std::string_view("__complete")) {
      printPart(completions(syntaxOf(app_), {argv + 2, argv + argc}));
      return 0;
    }
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& problem) {
      return app_.exit(problem) == 0 ? 0 : 2;
    }
    if (action_ == nullptr) {
      std::cerr << app_.help();
      return 2;
    }
    if (Ranks::world().rank() > 0) silence();
    if (Ranks::world().size() > 1 && action_ != train && action_ != eval && action_ != bench)
      throw InputError(
          "only train, eval and bench run on several ranks; start this command without a launcher");
    for (const std::string& library : options_.plugins) {
      try {
        Engine::Global().registerContext(library);
      } catch (const InputError& problem) {
        // Whatever needs it fails by name and the rest goes on, but a check must not test an older copy
        // instead.
        if (action_ == checkEngine || !std::filesystem::exists(library)) throw;
        warn(problem.what());
      }
    }
    action_(options_);
    return 0;
  }

 private:
  CLI::App* add(const std::string& name, Action action, const std::string& help) {
    CLI::App* command =
        app_.add_subcommand(name, help)->footer("")->callback([this, action] { action_ = action; });
    command->add_option("--plugin", options_.plugins, "Load an engine, layers or optimizers; repeatable")
        ->type_name("LIBRARY")
        ->allow_extra_args(false);
    return command;
  }

  void addNew() {
    CLI::App* command = app_.add_subcommand("new", "Write a commented INI file that fits your data");
    command->footer("")->callback([this] { action_ = newModel; });
    command
        ->add_option("DATA", options_.data,
                     "A folder of images for each class, a table, a .npy or idx array, or text")
        ->type_name("")
        ->required();
    command->add_option("OUT", options_.starter, "A new file; model.ini by default")->type_name("");
    command
        ->add_option("--labels", options_.labels,
                     "The table's column to predict, or the array's file of labels")
        ->type_name("NAME");
  }

  void addManual() {
    app_.add_subcommand("completion", "Print the script that completes this command in a shell")
        ->footer("")
        ->callback(
            [this] { action_ = [](const Options& options) { print(completionScript(options.topic)); }; })
        ->add_option("SHELL", options_.topic, "bash, zsh or fish")
        ->type_name("")
        ->required();
    app_.add_subcommand("man", "Print the man page")->footer("")->callback([this] {
      options_.topic = manPage(syntaxOf(app_));
      action_ = [](const Options& options) { print(options.topic); };
    });
  }

  /// A command that makes a model smaller, and compares it with the original.
  CLI::App* withStages(const std::string& name, Action action, const std::string& help,
                       std::vector<std::string>& spared) {
    CLI::App* command = withWeights(withModel(name, action, help));
    command->add_option("OUT", options_.converted, "A new .safetensors file")->type_name("")->required();
    command->add_option("--spare", spared, "Leave this layer whole; repeatable")
        ->type_name("LAYER")
        ->allow_extra_args(false);
    command->add_option("--seconds", options_.seconds, "Roughly how long to time each model for")
        ->type_name("S")
        ->check(CLI::Range(0.001, 3600.0));
    return command;
  }

  void addPrune() {
    PruneOptions& own = options_.prune;
    CLI::App* command =
        withStages("prune", prune, "Remove channels or small weights, and fine-tune", own.spared);
    CLI::App* how = command->add_option_group("Method")->require_option(1, 2)->footer("");
    how->add_option("--channels", own.channels, "Remove this share of each layer's filters or units")
        ->type_name("SHARE");
    how->add_option("--magnitude", own.magnitude, "Set this share of the weights to zero, the smallest")
        ->type_name("SHARE");
    command->add_option("--epochs", own.epochs, "Of fine-tuning; by default the model's, and 0 for none")
        ->type_name("N")
        ->check(CLI::Range(0, INT32_MAX).description(""));
  }

  void addQuantize() {
    QuantizeOptions& own = options_.quantize;
    CLI::App* command =
        withStages("quantize", quantize, "Store weights in 8 bits or fewer, and run on integers", own.spared);
    command
        ->add_option("--type", own.types,
                     "Of the weights: int8 (the default), uint8, fp8, int4, fp4, int2 or int1. Repeat it as "
                     "LAYER=TYPE for an exception")
        ->type_name("TYPE")
        ->delimiter(',')
        ->allow_extra_args(false);
    command
        ->add_option("--activations", own.activations,
                     "Of their inputs: uint8, int8, fp8 or none. By default uint8 for int8 and uint8 weights")
        ->type_name("TYPE");
    command
        ->add_option("--per", own.per,
                     "A scale for each tensor, each channel (the default), or so many weights")
        ->type_name("WHAT");
    command
        ->add_option("--input", options_.inputs,
                     "Samples to calibrate on, as for predict, not the training set")
        ->type_name("FILE");
    command->add_option("--samples", own.samples, "How many to calibrate on")
        ->type_name("N")
        ->default_val(calibrationSamples)
        ->check(CLI::Range(1, INT32_MAX).description(""));
    command->add_option("--epochs", own.epochs, "Of quantisation-aware fine-tuning; by default none")
        ->type_name("N")
        ->check(CLI::Range(0, INT32_MAX).description(""));
  }

  void addGenerate() {
    GenerateOptions& own = options_.generate;
    CLI::App* command =
        withWeights(withModel("generate", generate, "Have a language model go on with a text, or answer it"));
    CLI::App* source = command->add_option_group("Prompt")->require_option(1)->footer("");
    source->add_option("--prompt", own.prompt, "The text to go on with");
    source->add_option("--prompt-file", own.promptFile, "The same from a UTF-8 file or a pipe")
        ->type_name("FILE");
    command->add_flag("--chat", own.chats, "Make the prompt a user's turn, and print the assistant's");
    command->add_option("--system", own.system, "The same after this system turn")->type_name("TEXT");
    withSampling(command);

    command = withWeights(withModel("chat", chat, "Talk with a language model, a line for each turn"));
    command->add_option("--system", own.system, "A system turn to start with")->type_name("TEXT");
    withSampling(command);
  }

  void withSampling(CLI::App* command) {
    GenerateOptions& own = options_.generate;
    const auto option = [&](const char* name, auto& value, const char* type, const char* help) {
      return command->add_option(name, value, help)->type_name(type);
    };
    option("--max-tokens", own.maxTokens, "N", "256 by default");
    option("--temperature", own.sampling.temperature, "T",
           "1 by default; 0 always takes the likeliest token");
    option("--top-k", own.sampling.topK, "K", "Draw only from the K likeliest tokens");
    option("--top-p", own.sampling.topP, "P",
           "Draw only from the likeliest that together have this probability");
    option("--repetition-penalty", own.sampling.repetitionPenalty, "R",
           "Above 1, tokens that have come are less likely");
    option("--stop", own.stopStrings, "TEXT", "End before this text; repeatable")->allow_extra_args(false);
    command->add_flag("--ignore-end", own.ignoresEnd, "Go on after the token that ends a document or a turn");
    withTokenizer(command);
  }

  void withTokenizer(CLI::App* command) {
    command->add_option("--tokenizer", options_.generate.tokenizer, "For weights that came without one")
        ->type_name("FILE");
  }

  void addServe() {
    ServeOptions& own = options_.serve;
    CLI::App* command =
        withWeights(withModel("serve", serve, "Serve a language model with OpenAI's HTTP API"));
    command->add_option("--host", own.host, "127.0.0.1 by default; any but loopback needs an API key")
        ->type_name("H");
    command->add_option("--port", own.port, "8000 by default; 0 takes a free one")
        ->type_name("P")
        ->check(CLI::Range(0, 65535).description(""));
    command->add_option("--api-key", own.key, "What clients must send as their bearer token")
        ->type_name("KEY")
        ->envname("TRESTLE_API_KEY");
    command->add_option("--name", own.name, "What requests call the model; by default its file's name")
        ->type_name("NAME");
    // Each has a socket, and the HTTP library takes none numbered 1024 or more.
    command->add_option("--streams", own.streams, "How many requests run as a batch; 4 by default")
        ->type_name("N")
        ->check(CLI::Range(1, 256).description(""));
    command->add_option("--queue", own.queue, "How many more may wait; 128 by default")
        ->type_name("N")
        ->check(CLI::Range(0, 512).description(""));
    command
        ->add_option("--context", own.context, "Tokens for each stream; by default the model's, up to 4096")
        ->type_name("N");
    withTokenizer(command);
  }

  void addTokenize() {
    TokenizeOptions& own = options_.tokenize;
    CLI::App* group = app_.add_subcommand("tokenize", "Train a tokenizer, or encode or decode with one");
    group->footer("")->require_subcommand(1);
    const auto add = [&](const std::string& name, Action action, const std::string& help) {
      return group->add_subcommand(name, help)->callback([this, action] { action_ = action; });
    };
    const auto withInput = [&](CLI::App* command, const std::string& option, const std::string& help) {
      command->add_option("TOKENIZER", own.tokenizer, "A tokenizer.json, or a checkpoint")
          ->type_name("")
          ->required();
      CLI::Option* file =
          command->add_option("FILE", own.files, "By default standard input")->type_name("")->expected(1);
      command
          ->add_option_function<std::string>(
              option, [&own](const std::string& text) { own.text = text; }, help)
          ->excludes(file);
      return command;
    };

    CLI::App* command = add("train", trainTokenizer, "Learn a byte-level BPE tokenizer from text");
    command->add_option("FILES", own.files, "Plain text or JSON Lines")->type_name("")->required();
    command->add_option("--output", own.tokenizer, "The tokenizer.json to write")
        ->type_name("FILE")
        ->required();
    command->add_option("--vocab-size", own.size, "With bytes and special tokens; 8192 by default")
        ->type_name("N");
    command->add_option("--special", own.specials, "One more special token; repeatable")
        ->allow_extra_args(false);
    command->add_option("--pattern", own.pattern, "What a word is; no token spans two")->type_name("REGEX");
    command->add_option("--field", own.field, "The JSON key of the text; text by default")->type_name("KEY");

    command = withInput(add("encode", encodeText, "Print the ids of a text"), "--text", "Instead of a file");
    command->add_flag("--read-special", own.readsSpecials,
                      "Turn the text of special tokens into those tokens");
    command->add_flag("--count", own.counts, "Print only how many there are");

    withInput(add("decode", decodeIds, "Print the text of ids"), "--ids",
              "Instead of a file, as in '72 105'");
  }

  void withJson(CLI::App* command) {
    command->add_flag("--json", options_.json, "Print one JSON object per line");
  }

  CLI::App* withModel(const std::string& name, Action action, const std::string& help) {
    CLI::App* command = add(name, action, help);
    command
        ->add_option(
            "MODEL", options_.model,
            "An INI file, a checkpoint, an ONNX, GGUF or Keras file, or a Hugging Face folder or name")
        ->type_name("")
        ->required();
    command->add_option("--engine", options_.engine, "For layers that name none: cpu, cuda, auto, ...")
        ->type_name("NAME");
    command->add_option("--precision", options_.precision, "fp32, tf32, bf16, fp16 or fp8")->type_name("P");
    command->add_option("--threads", options_.threads, "For the cpu engine; by default all cores")
        ->type_name("N");
    command->add_option("--seed", options_.seed, "For first weights, shuffling, dropout and sampling")
        ->type_name("N");
    command->add_option("--set", options_.overrides, "Change or add a setting; repeatable")
        ->type_name("SECTION.KEY=VALUE")
        ->allow_extra_args(false);
    withJson(command);
    return command;
  }

  CLI::App* withWeights(CLI::App* command) {
    command
        ->add_option("--weights", options_.weights,
                     "Load weights first: .safetensors, .bin, .pt, .pth, .keras or .h5")
        ->type_name("FILE");
    command
        ->add_option("--rename", options_.renames,
                     "Rename its tensors, or give a file of such rules; repeatable")
        ->type_name("FROM=TO")
        ->allow_extra_args(false)
        ->needs("--weights");
    command->add_flag("--partial", options_.partial, "Load the weights that match, and leave the others")
        ->needs("--weights");
    command
        ->add_option("--layout", options_.layout,
                     "Of its dense matrices: out-in, as PyTorch's Linear, or in-out")
        ->type_name("L")
        ->check(CLI::IsMember({"out-in", "in-out"}).description(""))
        ->needs("--weights");
    command->add_flag("--list-weights", options_.listsWeights, "Say which tensor each weight came from")
        ->needs("--weights");
    return command;
  }

  CLI::App app_{"Trains and runs neural networks described in an INI file.", "trestle"};
  Options options_;
  Action action_ = nullptr;
};

int fail(const char* message, int status) noexcept {
  clearProgress();
  if (const std::string words = Ranks::lastWords(message); !words.empty())
    std::fprintf(stderr, "error: %s\n", words.c_str());
  return status;
}

}  // namespace
}  // namespace trestle::cli

int main(int argc, char** argv) {
  using trestle::cli::fail;
  try {
    trestle::setWarningHandler([](const std::string& message) { trestle::cli::note("warning: " + message); });
    return trestle::cli::Parser().run(argc, argv);
  } catch (const trestle::InputError& problem) {
    return fail(problem.what(), 2);
  } catch (const std::bad_alloc&) {
    return fail("out of memory; try recompute = true, or a smaller batch_size or model", 1);
  } catch (const std::exception& problem) {
    return fail(problem.what(), 1);
  }
}
