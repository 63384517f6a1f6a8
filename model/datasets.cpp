#include "model/datasets.h"

#include <cmath>
#include <set>

#include "data/classes.h"
#include "data/view.h"
#include "model/runner.h"

namespace trestle {
namespace {

bool isInput(const Field& field) { return field.role == Field::Role::input; }
/// Ids are never scaled or moved.
bool isQuantity(const Field& field) { return isInput(field) && field.idCount == 0; }
bool measures(const Dataset& set) { return set.normalize.valueOr(false); }
bool givesScaling(const Dataset& set) { return set.mean.has() || set.deviation.has(); }
bool splits(const Dataset& set) { return set.validationSplit.valueOr(0) > 0; }

/// Empty unless the keys give one.
Scaling givenScaling(const Dataset& set, const Field& input) {
  if (!givesScaling(set) || !isQuantity(input)) return {};
  if (set.normalize.has()) throw set.normalize.error("mean and std already say how; give them or this");
  const std::vector<double> mean = set.mean.valueOr({0});
  const std::vector<double> deviation = set.deviation.valueOr({1});
  const size_t size = std::max(mean.size(), deviation.size());
  if (mean.size() != deviation.size() && mean.size() > 1 && deviation.size() > 1)
    throw set.deviation.error(fmt::format("mean has {} values", mean.size()));
  Scaling scaling;
  for (size_t i = 0; i < size; ++i) {
    scaling.mean.push_back(static_cast<float>(mean[i % mean.size()]));
    scaling.deviation.push_back(static_cast<float>(deviation[i % deviation.size()]));
  }
  if (!scaling.fits(input.shape)) {
    throw(mean.size() == size ? set.mean : set.deviation)
        .error(fmt::format("give one value, or one for each channel or feature of {}", toString(input)));
  }
  return scaling;
}

/// Empty unless the keys give them.
std::vector<std::string> givenClasses(const Dataset& set, const Field& label) {
  const std::vector<std::string> classes = set.classes.valueOr({});
  if (std::ssize(classes) > classCount(label))
    throw set.classes.error(fmt::format("{}, is for {} classes", toString(label), classCount(label)));
  if (std::set(classes.begin(), classes.end()).size() < classes.size())
    throw set.classes.error("a name comes twice");
  return classes;
}

/// What the keys say, with no file read.
DataProfile givenProfile(Model& model, const Dataset& set) {
  const Network& network = model.runner().network;
  DataProfile profile;
  for (const Field& input : network.inputFields()) profile.edit(input).scaling = givenScaling(set, input);
  if (set.classes.has() && !network.heads().empty()) {
    const Field label = network.labelFields()[0];
    profile.edit(label).names.classes = givenClasses(set, label);
  }
  return profile;
}

/// The data set whose keys speak for the model: the training set if there is one.
const Dataset* leadingSet(const Model& model) {
  for (const DatasetMode mode : {DatasetMode::train, DatasetMode::valid, DatasetMode::test}) {
    if (model.dataset(mode)) return model.dataset(mode).get();
  }
  return nullptr;
}

void checkOpenable(Model& model, DatasetMode mode) {
  if (model.runner().network.heads().empty()) throw model.error("has no loss; set loss = cross or mse");
  if (!hasSamples(model, mode))
    throw InputError("the model has no [{}]; give it one, with a type and a path", sectionName(mode));
  const Dataset* training = model.dataset(DatasetMode::train).get();
  if (training != nullptr && splits(*training) && model.dataset(DatasetMode::valid))
    throw training->validationSplit.error("there is also a [valid_set]; keep one of the two");
}

/// Keys that work only in the training set must not be dropped silently.
void checkHeldOutKeys(const Dataset& set, const Dataset& leading) {
  if (splits(set)) throw set.validationSplit.error("only the training set can be split");
  if (*set.randomCrop > 0 || *set.randomFlip)
    warn(set.error("is not cropped or flipped; only training is").what());
  for (const char* key : {"normalize", "mean", "std", "classes"}) {
    if (!set.getProperty(key).empty() && set.getProperty(key) != leading.getProperty(key))
      warn(set.error(fmt::format("{} is ignored, because the training set decides it", key)).what());
  }
}

Split splitOf(const Dataset& set, const Samples& samples, bool takesHeldOut) {
  if (!splits(set)) return {};
  if (samples.size() < 2)
    throw set.validationSplit.error("it needs at least 2 samples, and not from a generator");
  const int64_t count = std::llround(*set.validationSplit * static_cast<double>(samples.size()));
  return {std::clamp<int64_t>(count, 1, samples.size() - 1), static_cast<uint64_t>(*set.splitSeed),
          takesHeldOut};
}

/// The whole training set if something has it open, and it is still the model's.
std::shared_ptr<const Samples> alreadyOpen(Model& model) {
  const DataProfile& profile = model.runner().profile;
  return profile.source.lock() == model.dataset(DatasetMode::train) ? profile.samples.lock() : nullptr;
}

std::shared_ptr<const Samples> openWhole(Model& model, DatasetMode mode, const std::vector<Field>& fields) {
  model.dataset(mode)->checkRequired();
  return model.dataset(mode)->open(fields, *model.seed + static_cast<uint64_t>(mode));
}

void measure(DataProfile& profile, const Dataset& set, const std::shared_ptr<const Samples>& samples,
             const std::vector<Field>& fields) {
  if (samples->size() == 0) throw set.normalize.error("a generator cannot be measured; give mean and std");
  std::vector<size_t> columns;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (isQuantity(fields[i])) columns.push_back(i);
  }
  const std::vector<Scaling> scalings =
      measureScaling(*viewOf(samples, {}, splitOf(set, *samples, false)), columns);
  for (size_t i = 0; i < columns.size(); ++i) profile.edit(fields[columns[i]]).scaling = scalings[i];
}

/// Opens the training set and takes the profile from it. Loaded weights keep their numbering of the classes
/// if the data has no others, and their normalisation if the keys say nothing and the columns are the same.
std::shared_ptr<const Samples> learnProfile(Model& model) {
  const Dataset& set = *model.dataset(DatasetMode::train);
  const DataProfile& old = model.runner().profile;
  DataProfile profile = givenProfile(model, set);
  std::vector<Field> fields = namedFields(model, old, true);
  for (Field& field : fields) {
    const std::vector<std::string>& given = profile.of(field).names.classes;
    field.keepsColumns = false;
    field.keepsClasses = !given.empty();
    if (field.keepsClasses) field.known.classes = given;
  }
  std::shared_ptr<const Samples> samples = openWhole(model, DatasetMode::train, fields);
  for (size_t i = 0; i < fields.size(); ++i) {
    FieldProfile& own = profile.edit(fields[i]);
    own.names.columns = samples->names[i].columns;
    // Ids that were encoded elsewhere say nothing against the model's own tokenizer.
    const std::string& tokenizer = samples->names[i].tokenizer;
    own.names.tokenizer = tokenizer.empty() ? fields[i].known.tokenizer : tokenizer;
    if (own.names.tokenizer == fields[i].known.tokenizer) own.text = old.of(fields[i]).text;
    if (fields[i].partlyIds && (measures(set) || givesScaling(set))) {
      warn(
          fmt::format("{}, holds ids, so none of it is normalised; give other features an input of their own",
                      toString(fields[i])));
    }
    if (own.names.classes.empty()) own.names.classes = samples->names[i].classes;
    if (!set.normalize.has() && !givesScaling(set) && own.names.columns == fields[i].known.columns)
      own.scaling = old.of(fields[i]).scaling;
  }
  if (measures(set)) measure(profile, set, samples, fields);
  try {
    toJson(profile);  // Throws now, rather than at the first save.
  } catch (const InputError& problem) {
    throw set.error(problem.what());
  }
  profile.source = model.dataset(DatasetMode::train);
  profile.samples = samples;
  model.runner().profile = std::move(profile);
  return samples;
}

/// Says so if the keys ask for another normalisation than the weights were trained with.
void compareScaling(const Dataset& set, const DataProfile& profile, const std::vector<Field>& fields) {
  const auto differs = [&](const Field& field) {
    const Scaling& scaling = profile.of(field).scaling;
    if (givesScaling(set)) return givenScaling(set, field) != scaling;
    return isQuantity(field) && set.normalize.has() && *set.normalize == scaling.mean.empty();
  };
  if (std::ranges::any_of(fields, differs))
    warn(set.error("asks for another normalisation than the weights were trained with, so theirs is used")
             .what());
}

Transform transformOf(const Model& model, const Field& input, const Scaling& scaling, bool augments) {
  if (!augments || !isQuantity(input)) return {scaling};
  const Dataset& set = *model.dataset(DatasetMode::train);
  if (input.shape[1] == 1 || (*set.randomCrop == 0 && !*set.randomFlip)) return {scaling};
  if (*set.randomCrop >= std::min(input.shape[1], input.shape[2]))
    throw set.randomCrop.error(fmt::format(
        "this is the padding, and must be less than the height and width of {}", toString(input)));
  return {scaling, *set.randomCrop, *set.randomFlip, static_cast<uint64_t>(*model.seed)};
}

std::unique_ptr<Samples> present(Model& model, DatasetMode mode, std::shared_ptr<const Samples> whole,
                                 const DataProfile& profile) {
  const bool training = mode == DatasetMode::train;
  std::vector<Transform> transforms;
  for (const Field& input : model.runner().network.inputFields())
    transforms.push_back(transformOf(model, input, profile.of(input).scaling, training));
  if (!training && model.dataset(mode)) return viewOf(std::move(whole), transforms);

  const Dataset& set = *model.dataset(DatasetMode::train);
  if (training && (*set.randomCrop > 0 || *set.randomFlip) &&
      std::ranges::none_of(transforms, [](const Transform& each) { return each.shift > 0 || each.flip; })) {
    throw set.error("crops or flips images, but no input has a height and a width");
  }
  const Split split = splitOf(set, *whole, !training);
  return viewOf(std::move(whole), transforms, split);
}

}  // namespace

bool hasSamples(const Model& model, DatasetMode mode) {
  const Dataset* training = model.dataset(DatasetMode::train).get();
  return model.dataset(mode) != nullptr ||
         (mode == DatasetMode::valid && training != nullptr && splits(*training));
}

std::unique_ptr<Samples> openSamples(Model& model, DatasetMode mode) {
  checkOpenable(model, mode);
  const DatasetMode source = model.dataset(mode) ? mode : DatasetMode::train;
  if (source == DatasetMode::train && !model.runner().profile.isKnown()) {
    const std::shared_ptr<const Samples> whole = learnProfile(model);
    return present(model, mode, whole, model.runner().profile);
  }
  const Dataset& set = *model.dataset(source);
  if (source != DatasetMode::train) checkHeldOutKeys(set, *leadingSet(model));
  const DataProfile profile = profileOf(model, set.hasNames());
  std::shared_ptr<const Samples> whole = source == DatasetMode::train ? alreadyOpen(model) : nullptr;
  if (!whole) whole = openWhole(model, source, namedFields(model, profile, true));
  return present(model, mode, whole, profile);
}

std::unique_ptr<Samples> openTrainingSamples(Model& model) {
  checkOpenable(model, DatasetMode::train);
  DataProfile& profile = model.runner().profile;
  std::shared_ptr<const Samples> whole = alreadyOpen(model);
  if (!whole && *model.continueTrain && profile.isKnown()) {
    const std::vector<Field> fields = namedFields(model, profile, true);
    compareScaling(*model.dataset(DatasetMode::train), profile, fields);
    profile.samples = whole = openWhole(model, DatasetMode::train, fields);
    profile.source = model.dataset(DatasetMode::train);
  }
  if (!whole) whole = learnProfile(model);
  return present(model, DatasetMode::train, whole, profile);
}

LoaderOptions loaderOptions(const Model& model, DatasetMode mode, bool training) {
  const bool isSplit = !model.dataset(mode);
  const Dataset& dataset = *model.dataset(isSplit ? DatasetMode::train : mode);
  return {.batchSize = *model.batchSize,
          .shuffle = !isSplit && dataset.shuffle.valueOr(training),
          .seed = static_cast<uint64_t>(*model.seed),
          .prefetch = *dataset.bufferSize,
          .workers = dataset.workers.valueOr(0)};
}

DataProfile profileOf(Model& model, bool named) {
  const DataProfile& profile = model.runner().profile;
  const Dataset* set = leadingSet(model);
  if (profile.isKnown() || set == nullptr) return profile;
  if (!measures(*set) && !(named && set->hasNames() && model.dataset(DatasetMode::train)))
    return givenProfile(model, *set);
  try {
    checkOpenable(model, DatasetMode::train);
    learnProfile(model);
    return profile;
  } catch (const InputError& problem) {
    if (measures(*set))
      throw set->normalize.error(fmt::format(
          "the weights came without a normalisation, so it must be measured, but {}", problem.what()));
    warn(fmt::format("the names of classes and columns are not known: {}", problem.what()));
    return givenProfile(model, *set);
  }
}

std::vector<Field> namedFields(Model& model, const DataProfile& profile, bool withLabels) {
  std::vector<Field> fields = model.runner().network.fields(withLabels);
  for (Field& field : fields) {
    field.known = profile.of(field).names;
    field.keepsColumns = field.keepsClasses = true;
  }
  return fields;
}

std::vector<Column> normalized(Model& model, std::vector<Column> columns) {
  const DataProfile& own = model.runner().profile;
  const DataProfile given = own.isKnown() ? DataProfile{} : profileOf(model, false);
  for (size_t i = 0; const Field& input : model.runner().network.inputFields())
    columns.at(i++).transform.scaling = (own.isKnown() ? own : given).of(input).scaling;
  return columns;
}

}  // namespace trestle
