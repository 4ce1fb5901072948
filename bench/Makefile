# Builds the measured programs into target/bench.
OUT := ../target/bench
CFLAGS := -std=gnu11 -O2 -g -Wall -Wextra -Wshadow -Werror -D_GNU_SOURCE

all: $(OUT)/pairs $(OUT)/everyday $(OUT)/limit $(OUT)/overhead $(OUT)/counts.so $(OUT)/smc.so

# It reads and writes the flags register, through the stack.
$(OUT)/pairs: CFLAGS += $(if $(filter x86_64,$(shell uname -m)),-mno-red-zone)

$(OUT)/%: %.c common.h | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

$(OUT)/%.so: %.c | $(OUT)
	$(CC) $(CFLAGS) -fno-builtin -fPIC -shared $< -o $@

$(OUT):
	mkdir -p $@
