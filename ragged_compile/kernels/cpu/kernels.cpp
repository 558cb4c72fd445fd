// One translation unit, so that the vector headers and the product tiles compile once.
#include "attention_backward.h"
#include "attention_forward.h"
#include "linear.h"
