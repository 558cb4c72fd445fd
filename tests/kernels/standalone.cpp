// The core as a program, so that it can run under an emulator. emulated.py says what it reads.
#include <cstdio>
#include <deque>
#include <string>

#include "core.cpp"

using namespace ragged;
namespace face = ragged::interface;

namespace {

constexpr int64_t kSizes[] = {4, 2, 2, 8, 1, 1};

struct Owned {
  std::vector<int64_t> shape, strides;
  std::vector<char> bytes;
  face::Tensor tensor;
};
std::deque<Owned> tensors;
std::deque<std::vector<face::Value>> lists;
std::deque<std::string> texts;

void read_bytes(void* to, int64_t count) {
  if (count && std::fread(to, count, 1, stdin) != 1) std::exit(0);
}
int64_t read_word() {
  int64_t word;
  return read_bytes(&word, 8), word;
}
void write_word(int64_t word) { std::fwrite(&word, 8, 1, stdout); }

std::string& read_text() {
  std::string& text = texts.emplace_back(read_word(), ' ');
  return read_bytes(text.data(), text.size()), text;
}

face::Tensor describe(Owned& own, face::ScalarType type) {
  return own.tensor = {type, std::ssize(own.shape), own.bytes.data(), own.shape.data(),
                       own.strides.data(), std::ssize(tensors) - 1};
}

face::Value read_value() {
  face::Value value{face::Value::Kind(read_word())};
  if (value.kind == value.kInteger || value.kind == value.kReal) value.integer = read_word();
  if (value.kind == value.kText) {
    const std::string& text = read_text();
    value.items = {text.data(), std::ssize(text)};
  } else if (value.kind == value.kList) {
    std::vector<face::Value>& items = lists.emplace_back(read_word());
    for (face::Value& item : items) item = read_value();
    value.items = {items.data(), std::ssize(items)};
  } else if (value.kind == value.kTensor) {
    const auto type = face::ScalarType(read_word());
    Owned& own = tensors.emplace_back();
    own.shape.resize(read_word()), own.strides.resize(own.shape.size());
    read_bytes(own.shape.data(), 8 * own.shape.size());
    read_bytes(own.strides.data(), 8 * own.shape.size());
    own.bytes.resize(read_word());
    read_bytes(own.bytes.data(), own.bytes.size());
    value.tensor = describe(own, type);
  }
  return value;
}

void empty(face::Host* host, face::ScalarType type, int64_t rank, const int64_t* shape,
           face::Tensor* result) {
  Owned& own = tensors.emplace_back(Owned{{shape, shape + rank}, std::vector<int64_t>(rank)});
  int64_t count = 1;
  for (int64_t dim = rank - 1; dim >= 0; count *= shape[dim--]) own.strides[dim] = count;
  own.bytes.resize(count * kSizes[type]);
  *result = describe(own, type), host->answered = 1;
}

// The other side has torch, so it converts.
void convert(face::Host* host, int64_t handle, face::ScalarType type, face::Tensor* result) {
  const Owned& source = tensors[handle];
  for (int64_t word : {int64_t{-9}, int64_t{type}, int64_t{source.tensor.type}}) write_word(word);
  write_word(source.shape.size());
  for (const auto* words : {&source.shape, &source.strides}) for (int64_t n : *words) write_word(n);
  write_word(source.bytes.size());
  std::fwrite(source.bytes.data(), 1, source.bytes.size(), stdout), std::fflush(stdout);
  *result = read_value().tensor, host->answered = 1;
}

int32_t in_turn(int64_t begin, int64_t end, int64_t grain, Share share, void* context) {
  for (; begin < end; begin += grain) share(begin, min(begin + grain, end), context);
  return 0;
}

}  // namespace

int main() {
  const face::Op* ops = ragged_start(in_turn, [](uint32_t* count) { return *count = 2, 0; }, 0);
  with_best_dot([](auto dot) { write_word(int64_t(dot())), std::fflush(stdout); });
  face::Host host{
      .empty = ::empty,
      .convert = convert,
      .identify = [](face::Host* host, int64_t handle, int64_t* storage,
                     int64_t* version) { *storage = handle + 1, *version = 0, host->answered = 1; },
      .watch = [](face::Host* host, int64_t, const char*, int64_t) { host->answered = 1; }};
  while (true) {
    const face::Op* op = ops;
    for (const std::string& name = read_text(); name != op->name;) ++op;
    const face::Value given = read_value();
    int64_t handles[face::kMostResults];
    const auto* arguments = static_cast<const face::Value*>(given.items.start);
    const int64_t count = op->run(&host, arguments, given.items.size, handles);
    write_word(count);
    for (int64_t i = 0; i < count; ++i) {
      const Owned& own = tensors[handles[i]];
      write_word(own.tensor.type), write_word(own.shape.size());
      for (const auto* words : {&own.shape, &own.strides}) for (int64_t n : *words) write_word(n);
      write_word(own.bytes.size());
      std::fwrite(own.bytes.data(), 1, own.bytes.size(), stdout);
    }
    std::fflush(stdout);
    ragged_forget_prepacked(0), tensors.clear(), lists.clear(), texts.clear();
  }
}
