// Copies of a group of layers: once as a backbone, or once for each time step with shared weights. The copies
// are ordinary layers, named as nntrainer names them, so checkpoints and .bin files need to know nothing of
// this.
#include <algorithm>
#include <set>

#include "model/layer_graph.h"
#include "model/model.h"

namespace trestle {
namespace {

using Strings = std::vector<std::string>;
using Connections = std::vector<Connection>;

class Unrolling final : public Configurable {
 public:
  std::string label() const override { return "addWithReferenceLayers"; }

  Property<int64_t> steps{this, "unroll_for", "1", "Time steps.", kinds::integer(1, LayerGraph::mostLayers)};
  Property<Connections> to{this, "recurrent_input", required, "Inputs that read the step before.", list()};
  Property<Connections> from{this, "recurrent_output", required, "The output that each reads.", list()};
  Property<Connections> sequences{this, "as_sequence", unset, "Ends that give every step.", list()};
  Property<Strings> sequenceInputs{this, "input_is_sequence", unset, "Inputs that differ from step to step.",
                                   kinds::listOf(kinds::name())};
  Property<bool> dynamic{this, "dynamic_time_seq", "false", "Has no effect.", kinds::boolean()};

 private:
  static Kind<Connections> list() { return kinds::listOf(Layer::connectionKind()); }
};

/// A layer to be. Its section is named, and has no keys that name layers.
struct Draft {
  Section section;
  Connections inputs;
  std::string sharedFrom;
  /// The draft that this is one time step of, if any.
  std::string original;
};
using Drafts = std::vector<Draft>;

Connections connections(const Strings& texts) {
  Connections parsed;
  const Kind<Connection> kind = Layer::connectionKind();
  for (const std::string& text : texts) {
    const std::optional<Connection> connection = kind.parse({"", text});
    if (!connection) throw InputError("addWithReferenceLayers: '{}' is not {}", text, kind.expected);
    parsed.push_back(*connection);
  }
  return parsed;
}

/// Without the drafts that no end depends on.
void prune(Drafts& drafts, Connections pending) {
  std::map<std::string, const Draft*> unused;
  for (const Draft& draft : drafts) unused[draft.section.name] = &draft;
  while (!pending.empty()) {
    const auto found = unused.extract(pending.back().layer);
    pending.pop_back();
    if (found) pending.insert(pending.end(), found.mapped()->inputs.begin(), found.mapped()->inputs.end());
  }
  std::erase_if(drafts, [&](const Draft& draft) { return unused.contains(draft.section.name); });
}

/// The reference layers under their new names. A layer outside the group keeps its name.
class Group {
 public:
  Group(const std::vector<std::shared_ptr<Layer>>& reference, const std::string& scope,
        const Connections& starts)
      : prefix_(scope.empty() ? "" : toLower(scope) + "/") {
    for (const auto& layer : reference) add(layer.get(), starts);
    for (Draft& draft : drafts) {
      for (Connection& input : draft.inputs) rename(input.layer);
      rename(draft.sharedFrom);
    }
  }

  /// A connection to a layer of the group, by its new name.
  Connection inside(const Connection& connection) const {
    return {drafts[number(connection.layer)].section.name, connection.output};
  }

  /// Where the source of the input "name(n)" is kept.
  Connection& source(const Connection& input) {
    Connections& sources = drafts[number(input.layer)].inputs;
    if (sources.empty()) sources.resize(1);
    if (input.output >= std::ssize(sources))
      throw InputError("addWithReferenceLayers: [{}] has no input {}; they count from 0", input.layer,
                       input.output);
    return sources[input.output];
  }

  /// Makes a start an input of the model.
  void detach(const Connection& start) {
    Draft& draft = drafts[number(start.layer)];
    if (draft.section.find("input_shape") == nullptr)
      throw InputError("addWithReferenceLayers was given no inputs, so [{}] needs an input_shape",
                       start.layer);
    draft.inputs.clear();
  }

  const std::string& prefix() const { return prefix_; }

  Drafts drafts;

 private:
  void add(const Layer* layer, const Connections& starts) {
    if (layer == nullptr) throw InputError("addWithReferenceLayers was given a null layer");
    layer->checkRegistered();
    const std::string name = layer->name.valueOr(layer->getType() + std::to_string(drafts.size()));
    if (std::ranges::count(names_, name) > 0) throw layer->error("has the name of an earlier layer");
    Draft draft{layer->describe(), layer->inputLayers.valueOr({}), layer->sharedFrom.valueOr("")};
    draft.section.name = prefix_ + name;
    std::erase_if(draft.section.settings, [](const Setting& setting) {
      return setting.key == "name" || setting.key == "input_layers" || setting.key == "shared_from";
    });
    if (draft.inputs.empty() && !layer->inputShape.has() && layer->inputCount().most > 0 &&
        std::ranges::count(starts, name, &Connection::layer) == 0) {
      if (names_.empty()) throw layer->error("has no input; name it among the starts");
      draft.inputs = {{names_.back()}};
    }
    names_.push_back(name);
    drafts.push_back(std::move(draft));
  }

  size_t number(const std::string& name) const {
    const auto found = std::ranges::find(names_, name);
    if (found == names_.end())
      throw InputError("addWithReferenceLayers: there is no layer '{}'; {}", name, suggest(name, names_));
    return found - names_.begin();
  }

  void rename(std::string& name) const {
    if (std::ranges::count(names_, name) > 0) name = prefix_ + name;
  }

  std::string prefix_;
  Strings names_;
};

class Unroller {
 public:
  Unroller(const Model& model, Group& group, const Unrolling& options)
      : model_(model), group_(group), options_(options), steps_(*options.steps) {
    if (options.to->size() != options.from->size())
      throw options.from.error("it needs one for each recurrent_input");
    if (steps_ * group.drafts.size() > LayerGraph::mostLayers)
      throw options.steps.error(fmt::format("that makes more than {} layers", LayerGraph::mostLayers));
    for (size_t i = 0; i < options.to->size(); ++i)
      feedback_[&group.source((*options.to)[i])] = group.inside((*options.from)[i]);
    for (const Draft& draft : group.drafts) members_.insert(draft.section.name);
  }

  Drafts unroll(const Connections& inputs, const Connections& ends) {
    for (const std::string& name : options_.sequenceInputs.valueOr({})) addSequence(name, inputs);
    for (int64_t step = 0; step < steps_; ++step) {
      for (const Draft& draft : group_.drafts) addStep(draft, step);
    }
    addEnds(ends);
    prune(drafts_, ends);
    shareWeights();
    return std::move(drafts_);
  }

 private:
  static std::string at(const std::string& name, int64_t step) { return fmt::format("{}/{}", name, step); }

  /// nntrainer reads layers named for each step. Without those, the rows of the input itself are the steps.
  void addSequence(const std::string& name, const Connections& inputs) {
    const auto input = std::ranges::find(inputs, name, &Connection::layer);
    if (input == inputs.end())
      throw options_.sequenceInputs.error(fmt::format("'{}' is not one of the inputs", name));
    const std::string scoped = group_.prefix() + name;
    const std::string named = model_.findLayer(at(name, 0)) ? name : scoped;
    const bool splits = model_.findLayer(name) && !model_.findLayer(at(named, 0));
    const std::string rows = scoped + "/rows";
    if (splits) {
      const std::vector<Setting> settings{
          {"type", "split"}, {"axis", "2"}, {"split_number", std::to_string(steps_)}};
      drafts_.push_back({{rows, settings}, {*input}});
    }
    for (int step = 0; step < steps_; ++step)
      sequences_[name].push_back(splits ? Connection{rows, step}
                                        : Connection{at(named, step), input->output});
  }

  void addStep(const Draft& original, int64_t step) {
    Draft& draft = drafts_.emplace_back(original);
    draft.original = original.section.name;
    draft.section.name = at(draft.original, step);
    for (size_t i = 0; i < draft.inputs.size(); ++i) {
      Connection& input = draft.inputs[i];
      if (const auto back = feedback_.find(&original.inputs[i]); back != feedback_.end() && step > 0) {
        input = {at(back->second.layer, step - 1), back->second.output};
      } else if (members_.contains(input.layer)) {
        input.layer = at(input.layer, step);
      } else if (sequences_.contains(input.layer)) {
        input = sequences_.at(input.layer)[step];
      }
    }
    std::erase(draft.inputs, Connection{});  // A start that is an input of the model, at step 0.
    // For nntrainer, should the model be saved as an INI file.
    if (toLower(draft.section.find("type")->value) == "zoneout_lstmcell") {
      draft.section.set({"max_timestep", std::to_string(steps_)});
      draft.section.set({"timestep", std::to_string(step)});
    }
  }

  /// Each end's name goes to a layer that passes on its outputs: of the last step, or of all steps joined.
  void addEnds(const Connections& ends) {
    Connections joined;
    for (const Connection& end : options_.sequences.valueOr({})) {
      if (std::ranges::count(ends, joined.emplace_back(group_.inside(end))) == 0)
        throw options_.sequences.error(fmt::format("{} is not one of the ends", toString(end)));
    }
    std::set<std::string> done;
    for (const Connection& end : ends) {
      if (!done.insert(end.layer).second) continue;
      int last = 0;
      for (const Connection& other : ends) last = std::max(last, other.layer == end.layer ? other.output : 0);
      if (std::cmp_greater(last, LayerGraph::mostLayers))
        throw InputError("addWithReferenceLayers: [{}] has no output {}", end.layer, last);
      Draft alias{{end.layer, {{"type", "identity"}}}};
      for (int output = 0; output <= last; ++output) {
        const bool isJoined = std::ranges::count(joined, Connection{end.layer, output}) > 0;
        alias.inputs.push_back(isJoined ? addConcat({end.layer, output})
                                        : Connection{at(end.layer, steps_ - 1), output});
      }
      drafts_.push_back(std::move(alias));
    }
  }

  Connection addConcat(const Connection& end) {
    Draft& concat = drafts_.emplace_back();
    concat.section = {fmt::format("{}/concat_{}", end.layer, end.output), {{"type", "concat"}}};
    for (int64_t step = 0; step < steps_; ++step) concat.inputs.push_back({at(end.layer, step), end.output});
    return {concat.section.name};
  }

  /// The weights belong to the first copy that is left.
  void shareWeights() {
    std::map<std::string, std::string> firsts;
    for (const Draft& draft : drafts_) firsts.emplace(draft.original, draft.section.name);
    for (Draft& draft : drafts_) {
      if (draft.original.empty()) continue;
      const auto first = firsts.find(draft.sharedFrom.empty() ? draft.original : draft.sharedFrom);
      if (first != firsts.end()) draft.sharedFrom = first->second;
      if (draft.sharedFrom == draft.section.name) draft.sharedFrom.clear();
    }
  }

  const Model& model_;
  const Group& group_;
  const Unrolling& options_;
  int64_t steps_;
  std::set<std::string> members_;
  /// For an input of a draft, what it reads of the step before.
  std::map<const Connection*, Connection> feedback_;
  std::map<std::string, Connections> sequences_;
  Drafts drafts_;
};

std::shared_ptr<Layer> build(Draft draft) {
  Strings inputs;
  for (const Connection& input : draft.inputs) inputs.push_back(toString(input));
  draft.section.set({"name", draft.section.name});
  if (!inputs.empty()) draft.section.set({"input_layers", join(inputs, ",")});
  if (!draft.sharedFrom.empty()) draft.section.set({"shared_from", draft.sharedFrom});
  return layerTypes().create(draft.section);
}

}  // namespace

void Model::addWithReferenceLayers(const Layers& reference, const std::string& scope, const Strings& inputs,
                                   const Strings& starts, const Strings& ends, ReferenceLayersType type,
                                   const std::vector<std::string>& properties) {
  if (ends.empty()) throw InputError("addWithReferenceLayers needs at least one end");
  if (!inputs.empty() && inputs.size() != starts.size()) {
    throw InputError("addWithReferenceLayers needs an input for each of its {} starts, not {}", starts.size(),
                     inputs.size());
  }
  const Connections sources = connections(inputs);
  const Connections entries = connections(starts);
  Group group(reference, scope, entries);
  for (size_t i = 0; i < entries.size(); ++i) {
    if (sources.empty()) {
      group.detach(entries[i]);
    } else {
      group.source(entries[i]) = sources[i];
    }
  }
  Connections exits = connections(ends);
  for (Connection& exit : exits) exit = group.inside(exit);

  Drafts drafts;
  if (type == ReferenceLayersType::RECURRENT) {
    Unrolling options;
    options.setProperty(properties);
    drafts = Unroller(*this, group, options).unroll(sources, exits);
  } else {
    if (!properties.empty()) warn("addWithReferenceLayers ignores the properties of a BACKBONE");
    drafts = std::move(group.drafts);
    prune(drafts, exits);
  }
  Layers made;
  for (Draft& draft : drafts) made.push_back(build(std::move(draft)));
  for (const auto& layer : made) addLayer(layer);
}

}  // namespace trestle
