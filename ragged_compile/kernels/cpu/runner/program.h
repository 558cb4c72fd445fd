// A program, and one run of it: boxed calls through torch's dispatcher, with no Python between
// them.
//
// A loaded program never changes, and each run has its own slots, so threads may share one.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>

#include "put_rows.h"

namespace ragged {
namespace {

using c10::IValue;
using Values = std::vector<IValue>;

// The rest of the arithmetic, and whatever overflows or divides by zero, is left to Python.
enum class Kind {
  Call,
  Getitem,
  Add,
  Sub,
  Mul,
  Floordiv,
  Mod,
  Min,
  Max,
  Eq,
  Ne,
  Lt,
  Le,
  Gt,
  Ge,
  Rest
};
constexpr std::string_view kKindNames[] = {"",         "getitem", "add",     "sub",     "mul",
                                           "floordiv", "mod",     "sym_min", "sym_max", "eq",
                                           "ne",       "lt",      "le",      "gt",      "ge"};

// What Python's binding would make of a number that is given for a tensor or a float.
IValue converted(const IValue& value, c10::TypeKind wanted) {
  if (wanted == c10::TypeKind::TensorType && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (wanted == c10::TypeKind::FloatType && value.isScalar()) return value.toScalar().toDouble();
  return value;
}

struct Operand {
  int64_t slot = -1;
  IValue constant;
  c10::TypeKind wanted = c10::TypeKind::AnyType;
  // For a list that holds a slot:
  std::vector<Operand> items;
  c10::TypePtr item_type;

  IValue read(const Values& slots) const {
    if (slot >= 0) return converted(slots[slot], wanted);
    if (!item_type) return constant;
    c10::impl::GenericList list(item_type);
    list.reserve(items.size());
    for (const Operand& item : items) list.push_back(item.read(slots));
    return list;
  }
};

struct Instruction {
  Kind kind;
  std::optional<c10::OperatorHandle> op;
  std::string name;
  bool is_tracked, may_put_rows;
  std::vector<Operand> arguments;
  std::vector<int64_t> results, frees;
};

struct Program : torch::CustomClassHolder {
  int64_t slots;
  bool is_light;  // whether torch's own ops between its linear layers can do with one thread
  std::vector<int64_t> tensor_slots, number_slots;
  std::vector<Instruction> instructions;
  std::vector<Operand> outputs;
  std::vector<size_t> linears;  // the instructions that runs may share
};

c10::OperatorHandle find_overload(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), name.c_str() + std::min(dot + 1, name.size()));
}

// None where Python has to answer.
IValue integer_arithmetic(Kind kind, int64_t a, int64_t b) {
  int64_t result;
  switch (kind) {
    case Kind::Add:
      return __builtin_add_overflow(a, b, &result) ? IValue() : IValue(result);
    case Kind::Sub:
      return __builtin_sub_overflow(a, b, &result) ? IValue() : IValue(result);
    case Kind::Mul:
      return __builtin_mul_overflow(a, b, &result) ? IValue() : IValue(result);
    case Kind::Floordiv:
      return a < 0 || b <= 0 ? IValue() : IValue(a / b);
    case Kind::Mod:
      return a < 0 || b <= 0 ? IValue() : IValue(a % b);
    case Kind::Min:
      return std::min(a, b);
    case Kind::Max:
      return std::max(a, b);
    case Kind::Eq:
      return a == b;
    case Kind::Ne:
      return a != b;
    case Kind::Lt:
      return a < b;
    case Kind::Le:
      return a <= b;
    case Kind::Gt:
      return a > b;
    case Kind::Ge:
      return a >= b;
    default:
      return {};
  }
}

// Replaces the arguments on the stack with the results.
void execute(const Instruction& instruction, Values& stack) {
  if (instruction.may_put_rows && put_rows(stack)) return stack.resize(1);
  if (instruction.kind == Kind::Call) {
    std::optional<at::AutoDispatchBelowADInplaceOrView> untracked;
    if (!instruction.is_tracked) untracked.emplace();
    return instruction.op->callBoxed(stack);
  }
  IValue result;
  if (instruction.kind == Kind::Getitem) {
    const c10::ArrayRef<IValue> list = stack.at(0).toListRef();
    const int64_t index = stack.at(1).toInt();
    result = list.at(index < 0 ? index + list.size() : index);
  } else if (stack.size() == 2 && stack[0].isInt() && stack[1].isInt()) {
    result = integer_arithmetic(instruction.kind, stack[0].toInt(), stack[1].toInt());
  }
  if (!result.isNone() || instruction.kind == Kind::Getitem) {
    stack.resize(1);
    stack[0] = std::move(result);
    return;
  }
  c10::impl::GenericList operands(c10::AnyType::get());
  for (IValue& operand : stack) operands.push_back(std::move(operand));
  stack = {instruction.name, operands};
  instruction.op->callBoxed(stack);
}

// It can stop before any instruction, and go on in another thread.
class Run {
 public:
  const Program& program;

  Run(const Program& program, const IValue& tensors, const IValue& numbers)
      : program(program), slots_(program.slots) {
    place(tensors.toListRef(), program.tensor_slots);
    place(numbers.toListRef(), program.number_slots);
  }

  void advance_to(size_t end) {
    while (next_ < end) {
      execute(program.instructions[next_], load());
      store();
    }
  }

  IValue argument(size_t place) const {
    return program.instructions[next_].arguments[place].read(slots_);
  }

  // For the next instruction, which has been executed elsewhere.
  void accept(IValue result) {
    stack_ = {std::move(result)};
    store();
  }

  IValue finish() {
    advance_to(program.instructions.size());
    c10::impl::GenericList outputs(c10::AnyType::get());
    for (const Operand& output : program.outputs) outputs.push_back(output.read(slots_));
    return outputs;
  }

 private:
  void place(c10::ArrayRef<IValue> given, const std::vector<int64_t>& places) {
    TORCH_CHECK_TYPE(given.size() == places.size(), "the program takes other inputs");
    for (size_t i = 0; i < places.size(); ++i) slots_[places[i]] = given[i];
  }

  Values& load() {
    for (const Operand& argument : program.instructions[next_].arguments) {
      stack_.push_back(argument.read(slots_));
    }
    return stack_;
  }

  void store() {
    const Instruction& instruction = program.instructions[next_++];
    for (size_t i = 0; i < stack_.size(); ++i)
      slots_[instruction.results[i]] = std::move(stack_[i]);
    stack_.clear();
    for (int64_t slot : instruction.frees) slots_[slot] = IValue();
  }

  Values slots_, stack_;
  size_t next_ = 0;
};

}  // namespace
}  // namespace ragged
