// Models: opening, training, predicting and generating.
#include <sstream>

#include "bindings/common/operation.h"
#include "convert/convert.h"
#include "convert/onnx/onnx.h"
#include "convert/weights.h"
#include "data/arrays.h"
#include "engine/ranks.h"
#include "formats/ini.h"
#include "language/generator.h"
#include "language/translator.h"
#include "model/evaluation.h"
#include "model/inference.h"
#include "model/interruption.h"
#include "model/predict.h"
#include "model/quantize.h"
#include "model/run_log.h"
#include "model/runner.h"

namespace trestle::bindings {
namespace {

using A = const Arguments&;
using Strings = std::vector<std::string>;

struct Session final : Object {
  explicit Session(std::unique_ptr<Model> opened) : model(std::move(opened)) {
    fitOnnxInputs(*model);
    model->compile();
    bytes = weightBytes(*model);
  }

  /// The tokenizer may be about to change.
  void forgetLanguage() {
    generator.reset();
    language.reset();
  }

  const std::unique_ptr<Model> model;
  /// The call that is under way, and whose callbacks may be using the model.
  const char* running = nullptr;
  // Kept for their plans.
  std::optional<LanguageModel> language;
  std::optional<TextGenerator> generator;
  int64_t capacity = 0;
  std::optional<Translator> translator;
  int64_t translatorTokens = 0;
};

/// Held by the calls that a callback must not make.
class Exclusive {
 public:
  Exclusive(A a, const char* name) : session(a.object<Session>(0)) {
    if (session.running)
      throw InputError("{} cannot be called while {} runs on the same model", name, session.running);
    session.running = name;
  }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;
  ~Exclusive() { session.running = nullptr; }

  Session& session;
};

/// For the calls that only the callbacks of `fit` may make.
Model& modelOf(A a) {
  const Session& session = a.object<Session>(0);
  if (session.running && session.running != std::string_view("fit"))
    throw InputError("the model cannot be used while {} runs on it", session.running);
  return *session.model;
}

Value hold(std::unique_ptr<Model> model) {
  return std::shared_ptr<Object>(std::make_shared<Session>(std::move(model)));
}

Strings texts(const Value& list, const std::string& (Value::*read)() const = &Value::name) {
  Strings all;
  for (const Value& item : list.items()) all.push_back((item.*read)());
  return all;
}

/// From settings whose keys are "SECTION.KEY", or plain keys of [Model].
Strings overrides(const std::vector<Setting>& settings) {
  Strings all;
  for (const Setting& setting : settings)
    all.push_back((setting.key.find('.') == std::string::npos ? "model." : "") + setting.key + "=" +
                  setting.value);
  return all;
}

Value open(A a) {
  const auto watcher = [&](const std::string&, int64_t, int64_t) { a.poll(); };
  return hold(loadModel(a[0].name(), overrides(a[1].settings()), watcher));
}

/// From a record of its keys, or from the name of its type.
Section sectionOf(const std::string& name, const Value& keys) {
  return {name, keys.as<std::string>() ? std::vector<Setting>{{"type", keys.name()}} : keys.settings()};
}

/// Moves the settings whose keys are "NAME.KEY" into the section of the layer that has that name.
void takeOwn(Section& layer, std::vector<Setting>& settings) {
  if (!layer.find("name")) return;
  const std::string name = toLower(layer.find("name")->value);
  std::erase_if(settings, [&](const Setting& setting) {
    const bool isOwn = setting.key.rfind('.') == name.size() && setting.key.starts_with(name);
    if (isOwn) layer.set({setting.key.substr(name.size() + 1), setting.value});
    return isOwn;
  });
}

Value create(A a) {
  std::vector<Setting> settings = a[3].settings();
  Description layers;
  for (const Value& layer : a[0].items()) {
    Section& section = layers.emplace_back(sectionOf("", layer));
    takeOwn(section, settings);
    section.origin.place = fmt::format("layer {}", layers.size() - 1);
    for (Setting& setting : section.settings) setting.origin = section.origin;
  }
  Description description;
  if (a.has(1)) description.push_back(sectionOf("optimizer", a[1]));
  if (a.has(2)) description.push_back(sectionOf("learningratescheduler", a[2]));
  for (const std::string& text : overrides(settings)) applyOverride(description, text);
  std::unique_ptr<Model> model = createModel();
  model->apply(description);
  for (const Section& layer : layers) model->addLayer(layerTypes().create(layer));
  return hold(std::move(model));
}

/// One array, or a list with one for each input or label. Their memory is used where it lies.
std::vector<SharedArray> arrays(const Value& value, const std::string& name) {
  const List* list = value.as<List>();
  const bool several = list != nullptr && std::ranges::any_of(*list, &Value::isArray);
  std::vector<SharedArray> all;
  for (const Value& item : several ? *list : List(value.isNothing() ? 0 : 1, value)) {
    ArrayPointer array = item.array();
    if (!array->isDense()) array = HostArray::owning(array->copy());
    all.push_back({several ? fmt::format("{}[{}]", name, all.size()) : name, array->type, array->data});
  }
  return all;
}

/// Gives the model a data set while it lives: a record of the section's keys, with arrays as x and y.
class LentDataset {
 public:
  LentDataset(Model& model, DatasetMode mode, const Value& data)
      : model_(model), mode_(mode), own_(model.dataset(mode)) {
    Record keys = data.members();
    std::erase_if(keys, [](const Member& each) { return each.key == "x" || each.key == "y"; });
    const Section section = sectionOf(sectionName(mode), std::move(keys));
    if (data["x"].isNothing() && data["y"].isNothing()) {
      if (!section.settings.empty()) model.setDataset(mode, datasetTypes().create(section));
      return;
    }
    if (section.find("type"))
      throw InputError("[{}] has arrays and a type; give one of the two", section.name);
    std::shared_ptr<Dataset> dataset = datasetSharing(arrays(data["x"], "x"), arrays(data["y"], "y"));
    dataset->configure(section);
    model.setDataset(mode, std::move(dataset));
  }
  LentDataset(const LentDataset&) = delete;
  LentDataset& operator=(const LentDataset&) = delete;
  ~LentDataset() { model_.setDataset(mode_, own_); }

 private:
  Model& model_;
  DatasetMode mode_;
  std::shared_ptr<Dataset> own_;
};

Value valueOf(const std::optional<double>& number) { return number ? Value(*number) : Value(); }

Value valueOf(const RunStats& stats) {
  return Record{{"loss", stats.loss},
                {"accuracy", valueOf(stats.accuracy)},
                {"mae", valueOf(stats.meanAbsoluteError)},
                {"rmse", valueOf(stats.rootMeanSquaredError)},
                {"samples", stats.samples}};
}

Value valueOf(const EpochStats& stats) {
  return Record{{"epoch", stats.epoch},
                {"loss", stats.train.loss},
                {"samples", stats.train.samples},
                {"seconds", stats.train.seconds},
                {"step", stats.step},
                {"learning_rate", stats.learningRate},
                {"valid", stats.valid ? valueOf(*stats.valid) : Value()}};
}

/// Whatever a language throws in a callback ends the work in good order, and is thrown again afterwards.
struct Stopping {
  bool stopped = false;
  std::exception_ptr problem;

  /// A callback stops the work by returning false.
  void tell(const Callback& callback, const Value& news) {
    guard([&] {
      const Value answer = callback ? callback(List(1, news)) : Value();
      stopped = answer.as<bool>() && !answer.flag();
    });
  }
  bool ask(const Poll& poll) { return guard(poll); }
  void rethrow() const {
    if (problem) std::rethrow_exception(problem);
  }

 private:
  bool guard(const std::function<void()>& action) {
    try {
      if (!stopped) action();
    } catch (...) {
      problem = std::current_exception();
      stopped = true;
    }
    return stopped;
  }
};

Value fit(A a) {
  const Exclusive use(a, "fit");
  Model& model = *use.session.model;
  const LentDataset train(model, DatasetMode::train, a[1]);
  const LentDataset valid(model, DatasetMode::valid, a[2]);
  const Callback onEpoch = a.callback(4);
  const Callback onProgress = a.callback(5);
  for (const Setting& setting : a[3].settings()) model.set(setting);
  std::optional<RunLog> log;
  if (a.has(6)) log.emplace(a[6].name());

  struct BetweenEpochs : std::exception {};  // `stop` is asked only after one more step.
  List history;
  Stopping stopping;
  const TrainCallbacks callbacks{
      .progress = [&](const EpochStats& soFar, int64_t) { stopping.tell(onProgress, valueOf(soFar)); },
      .epoch =
          [&](const EpochStats& stats) {
            stopping.tell(onEpoch, history.emplace_back(valueOf(stats)));
            if (Ranks::world().any("the end of an epoch", stopping.ask(a.poll))) throw BetweenEpochs();
          },
      .stop = [&] { return stopping.ask(a.poll); }};
  use.session.forgetLanguage();
  try {
    model.train({}, log ? log->attachTo(callbacks) : callbacks);
  } catch (const BetweenEpochs&) {  // NOLINT(bugprone-empty-catch)
  }
  stopping.rethrow();
  return history;
}

Value evaluate(A a) {
  Model& model = modelOf(a);
  const LentDataset test(model, DatasetMode::test, a[1]);
  const Interruptible scope(a.poll);
  return valueOf(model.evaluate(scoredSet(model)));
}

/// The files that x names; none if it holds numbers.
std::vector<std::filesystem::path> filesIn(const Value& x) {
  const List* list = x.as<List>();
  if (!(list && !list->empty() ? list->front() : x).as<std::string>()) return {};
  const Strings names = texts(x);
  return {names.begin(), names.end()};
}

/// N:C:H:W, less C, and then H, where they are 1.
Value resultOf(Array values) {
  Dims shape{values.shape()[0]};
  for (int axis = 1; axis < 4; ++axis) {
    if (axis == 3 || shape.size() > 1 || values.shape()[axis] != 1) shape.push_back(values.shape()[axis]);
  }
  values.reshape(shape);
  return HostArray::owning(std::move(values));
}

Value predictValues(A a) {
  Model& model = modelOf(a);
  const Interruptible scope(a.poll);
  List results;
  if (const auto files = filesIn(a[1]); !files.empty()) {
    for (Prediction& output : predict(model, files).outputs)
      results.push_back(resultOf(std::move(output.values)));
  } else {
    const std::vector<Field>& fields = model.runner().network.inputFields();
    for (Array& output : infer(model, *fitArrays(arrays(a[1], "x"), fields, Batching::optional)))
      results.push_back(resultOf(std::move(output)));
  }
  return results.size() == 1 ? results[0] : Value(results);
}

Value classify(A a) {
  Model& model = modelOf(a);
  const Interruptible scope(a.poll);
  const int64_t top = a.integer(2, 3);
  if (top < 1) throw InputError("top is {}; it must be at least 1", top);
  const Strings files = texts(a[1]);
  const Predictions predictions = predict(model, {files.begin(), files.end()});
  const auto output = std::ranges::find_if(predictions.outputs, &Prediction::classifies);
  if (output == predictions.outputs.end())
    throw InputError("no output of the model has classes; use predict");
  List samples;
  for (int64_t sample = 0; sample < std::ssize(predictions.samples); ++sample) {
    List guesses;
    for (const Guess& guess : output->likeliest(sample, top))
      guesses.emplace_back(Record{{"name", guess.name}, {"score", double{guess.value}}});
    samples.emplace_back(std::move(guesses));
  }
  return samples;
}

Tokens promptOf(const Value& prompt, const LanguageModel& language) {
  if (!prompt.as<List>()) return language.prompt(prompt.text());
  std::vector<Message> messages;
  for (const Value& turn : prompt.items()) messages.push_back({turn["role"].text(), turn["content"].text()});
  return language.chatPrompt(messages);
}

Value generate(A a) {
  const Exclusive use(a, "generate");
  Session& session = use.session;
  if (Translator::takes(*session.model)) throw InputError("this is a translation model; use translate");
  if (!session.language) session.language.emplace(*session.model);
  Request request{promptOf(a[1], *session.language)};
  request.maxTokens = a.integer(2, request.maxTokens);
  Sampling& how = request.sampling;
  how = {a.real(6, how.repetitionPenalty), a.real(3, how.temperature), a.integer(4, how.topK),
         a.real(5, how.topP), a.integer(7, *session.model->seed)};
  request.stopStrings = texts(a[8], &Value::text);
  Stopping stopping;
  request.onText = [&, onText = a.callback(9)](std::string_view text) {
    if (!text.empty()) stopping.tell(onText, std::string(text));
    return !stopping.ask(a.poll);
  };
  const int64_t needed = capacityFor(*session.language, std::ssize(request.prompt), request.maxTokens);
  if (!session.generator || session.capacity < needed) {
    session.generator.emplace(*session.language, GeneratorOptions{.context = needed});
    session.capacity = needed;
  }
  const Completion completion = session.generator->generate(std::move(request));
  stopping.rethrow();
  List tokens;
  for (const int64_t token : completion.tokens) tokens.emplace_back(token);
  return Record{
      {"text", completion.text}, {"tokens", tokens}, {"end", std::string(toString(completion.end))}};
}

Value translate(A a) {
  const Exclusive use(a, "translate");
  Session& session = use.session;
  const Translator::Options options{.maxTokens = a.integer(2, Translator::Options().maxTokens)};
  if (!session.translator || session.translatorTokens != options.maxTokens) {
    session.translator.emplace(*session.model, options);
    session.translatorTokens = options.maxTokens;
  }
  const Strings all = texts(a[1], &Value::text);
  List results;
  for (int64_t first = 0; first < std::ssize(all); first += options.batch, a.poll()) {
    const Strings batch(all.begin() + first, all.begin() + std::min(first + options.batch, std::ssize(all)));
    for (const Translation& translation : session.translator->translate(batch))
      results.emplace_back(translation.text);
  }
  return results;
}

MatrixLayout layoutOf(const Value& name) {
  if (name.isNothing()) return MatrixLayout::deduced;
  if (name.text() != "out-in" && name.text() != "in-out")
    throw InputError("there is no layout '{}'; use out-in or in-out", name.text());
  return name.text() == "out-in" ? MatrixLayout::outIn : MatrixLayout::inOut;
}

Value loadFile(A a) {
  const Exclusive use(a, "loading weights");
  Model& model = *use.session.model;
  const std::string& path = a[1].name();
  const WeightOptions options{texts(a[3]), a.flag(2), layoutOf(a[4])};
  use.session.forgetLanguage();
  std::vector<std::string> loaded = model.weightNames();
  if (isForeignWeights(path)) {
    loaded = loadWeights(model, path, options).matched;
  } else if (!options.renames.empty() || a.has(4)) {
    throw InputError("{} has Trestle's own names; rename and layout are for other frameworks' files", path);
  } else if (options.partial) {
    loaded = loadMatching(model, path).matched;
  } else {
    model.load(path);
  }
  return List(loaded.begin(), loaded.end());
}

Value save(A a) {
  Model& model = modelOf(a);
  const std::string& path = a[1].name();
  const std::string type = a.has(2) ? a[2].name() : "";
  if (type != "torch") return saveModel(model, path, type), Value();
  if (!toLower(path).ends_with(".safetensors"))
    throw InputError("{}: for PyTorch, the name must end in .safetensors", path);
  Ranks::world().onFirst("a save", [&] { saveTorchWeights(model, path); });
  return {};
}

Value weights(A a) {
  Model& model = modelOf(a);
  Record all;
  for (const std::string& name : model.weightNames())
    all.push_back({name, HostArray::owning(model.getWeight(name))});
  return all;
}

Value summary(A a) {
  std::ostringstream text;
  modelOf(a).summarize(text);
  return text.str();
}

}  // namespace

void addModelOperations(Operations& table) {
  table.insert(
      table.end(),
      {
          {"_load source settings", open},
          {"_model layers optimizer schedule settings", create},
          {"_fit model data validation keys on_epoch on_progress log", fit},
          {"_evaluate model data", evaluate},
          {"_predict model x", predictValues},
          {"_classify model files top", classify},
          {"_generate model prompt max_tokens temperature top_k top_p repetition_penalty seed stop on_text",
           generate},
          {"_translate model texts max_tokens", translate},
          {"_save model path type", save},
          {"_load_weights model path partial rename layout", loadFile},
          {"_weights model", weights},
          {"_set_weight model name values",
           [](A a) { return modelOf(a).setWeight(a[1].name(), a[2].array(DType::f32)->copy()), Value(); }},
          {"_summary model", summary},
      });
}

}  // namespace trestle::bindings
