// libtorch has no hooks on saved tensors in C++, so a call is one autograd node. The first run
// records a graph only to learn which parameters it reaches; they become inputs of that node, and
// the graph is dropped. A recorded backward pass is such a call itself.
#include "offgrid/train/recompute.h"

#include <memory>
#include <unordered_set>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "train/replay.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::Node;
using torch::autograd::variable_list;

constexpr std::string_view kRecompute = "checkpoint_activations";

bool is_differentiable(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

variable_list as_new_leaves(variable_list tensors) {
  for (Tensor& tensor : tensors) {
    if (is_differentiable(tensor)) {
      tensor = tensor.detach().requires_grad_();
    }
  }
  return tensors;
}

// The leaves other than `inputs` on which `outputs` depend. This thread's nodes before
// `first_node` are older than the call.
variable_list reached_parameters(const variable_list& outputs, const variable_list& inputs,
                                 uint64_t first_node) {
  std::unordered_set<const Node*> seen;
  std::vector<torch::autograd::Edge> pending;
  for (const Tensor& output : outputs) {
    if (is_differentiable(output)) {
      pending.push_back(torch::autograd::impl::gradient_edge(output));
    }
  }
  variable_list parameters;
  while (!pending.empty()) {
    const auto node = std::move(pending.back().function);
    pending.pop_back();
    if (node == nullptr || !seen.insert(node.get()).second) {
      continue;
    }
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get())) {
      if (std::ranges::none_of(inputs,
                               [&](const Tensor& in) { return in.is_same(leaf->variable); })) {
        parameters.push_back(leaf->variable);
      }
      continue;
    }
    TORCH_CHECK(node->sequence_nr() >= first_node ||
                    node->thread_id() != at::RecordFunction::currentThreadId(),
                kRecompute, ": the function uses a result of ", node->name(),
                " that was computed before the call; pass that tensor as an input");
    pending.insert(pending.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return parameters;
}

struct RecordedCall : torch::CustomClassHolder {
  TensorFunction function;
  std::optional<Replay> replay;  // none for a backward pass, which replays its own forward pass
  size_t inputs;
  std::vector<size_t> places;  // of the outputs that have gradients
};

// From {the call's inputs, the gradients of its outputs} to the gradients of `wanted`, which counts
// the inputs and then the parameters.
struct Pullback {
  c10::intrusive_ptr<RecordedCall> call;
  variable_list parameters;
  std::vector<size_t> wanted;
  bool is_recorded;

  variable_list operator()(const variable_list& arguments) const {
    const at::AutoGradMode recording(true);
    variable_list gradients(wanted.size());
    const auto body = [&] { differentiate(arguments, gradients); };
    if (call->replay.has_value()) {
      call->replay->run(body);
    } else {
      body();
    }
    return gradients;
  }

 private:
  void differentiate(const variable_list& arguments, variable_list& gradients) const {
    variable_list sources(arguments.begin(),
                          arguments.begin() + static_cast<int64_t>(call->inputs));
    const variable_list results = call->function(sources);
    sources.insert(sources.end(), parameters.begin(), parameters.end());
    variable_list outputs;
    variable_list cotangents;
    for (size_t i = 0; i < call->places.size(); ++i) {
      if (const Tensor& cotangent = arguments[call->inputs + i]; cotangent.defined()) {
        const size_t place = call->places[i];
        TORCH_CHECK(place < results.size() && is_differentiable(results[place]) &&
                        results[place].sizes() == cotangent.sizes(),
                    kRecompute, ": the function gave another result ", place, " when it ran again");
        outputs.push_back(results[place]);
        cotangents.push_back(cotangent);
      }
    }
    variable_list leaves;
    for (const size_t place : wanted) {
      leaves.push_back(sources[place]);
    }
    // As in any backward pass, autocast is off.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (!outputs.empty() && !leaves.empty()) {
      gradients = torch::autograd::grad(outputs, leaves, cotangents, is_recorded, is_recorded,
                                        /*allow_unused=*/true);
    }
  }
};

variable_list run_and_forget(TensorFunction function, const variable_list& inputs, bool replays);

struct Recomputed : torch::autograd::Function<Recomputed> {
  // `sources` are the inputs that are defined and then the parameters, and `all` has the others
  // too.
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/,
                               const std::reference_wrapper<const variable_list>& all,
                               const c10::intrusive_ptr<RecordedCall>& call,
                               const std::reference_wrapper<const variable_list>& outputs) {
    context->save_for_backward(all.get());
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    context->set_materialize_grads(false);
    return outputs.get();
  }

  // NOLINTNEXTLINE(misc-no-recursion): once for each order of the derivative.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list saved = context->get_saved_variables();
    Pullback pullback{.call = c10::static_intrusive_pointer_cast<RecordedCall>(
                          context->saved_data["call"].toCapsule()),
                      .is_recorded = at::GradMode::is_enabled()};
    std::vector<size_t> edges;  // of the wanted ones, among this node's
    size_t edge = 0;
    for (size_t i = 0; i < saved.size(); edge += saved[i++].defined() ? 1 : 0) {
      if (saved[i].defined() && context->needs_input_grad(edge)) {
        TORCH_CHECK(i < pullback.call->inputs || torch::autograd::impl::hooks(saved[i]).empty(),
                    kRecompute, ": the hook of a parameter would run twice; pass it as an input");
        pullback.wanted.push_back(i);
        edges.push_back(edge);
      }
    }
    const auto parameters = saved.begin() + static_cast<int64_t>(pullback.call->inputs);
    pullback.parameters.assign(parameters, saved.end());
    saved.erase(parameters, saved.end());
    saved.insert(saved.end(), grads.begin(), grads.end());
    const variable_list found = pullback.is_recorded
                                    ? run_and_forget(pullback, saved, /*replays=*/false)
                                    : pullback(as_new_leaves(saved));
    variable_list gradients(edge + 3);
    for (size_t i = 0; i < edges.size(); ++i) {
      gradients[edges[i]] = found[i];
    }
    return gradients;
  }
};

// NOLINTNEXTLINE(misc-no-recursion): likewise.
variable_list run_and_forget(TensorFunction function, const variable_list& inputs, bool replays) {
  const auto call = c10::make_intrusive<RecordedCall>();
  call->function = std::move(function);
  call->inputs = inputs.size();
  variable_list all = inputs;
  variable_list results;
  variable_list outputs;
  const auto body = [&] {
    const variable_list leaves = as_new_leaves(inputs);
    const uint64_t first_node = at::sequence_number::peek();
    results = call->function(leaves);
    std::ranges::move(reached_parameters(results, leaves, first_node), std::back_inserter(all));
    for (size_t place = 0; place < results.size(); ++place) {
      if (is_differentiable(results[place])) {
        call->places.push_back(place);
        outputs.push_back(results[place] = results[place].detach());
      }
    }
  };
  if (replays) {
    call->replay = Replay::record(body);
  } else {
    body();
  }
  variable_list sources = all;
  std::erase_if(sources, [](const Tensor& tensor) { return !tensor.defined(); });
  if (!outputs.empty()) {
    const variable_list tied =
        Recomputed::apply(at::TensorList(sources), std::cref(all), call, std::cref(outputs));
    for (size_t i = 0; i < tied.size(); ++i) {
      results[call->places[i]] = tied[i];
    }
  }
  return results;
}

}  // namespace

std::vector<Tensor> detail::checkpoint_function(TensorFunction function,
                                                const std::vector<Tensor>& inputs) {
  return at::GradMode::is_enabled() ? run_and_forget(std::move(function), inputs, /*replays=*/true)
                                    : function(inputs);
}

}  // namespace offgrid::train
