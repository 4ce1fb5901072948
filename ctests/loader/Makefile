# Builds the programs of tests/host/loader-tests into target/ctests/loader.
OUT := ../../target/ctests/loader
CFLAGS := -std=gnu11 -O1 -g -Wall -Wextra -Wshadow -Werror -D_GNU_SOURCE -pthread
HERE := -Wl,--enable-new-dtags,-rpath,'$$ORIGIN'
HEADERS := busy.h ../harness/kernel_tcp.h
PROGRAMS := by_name symbols bypasses opening tools tools-address tools-thread tools-own-defaults foreign-musl
LIBRARIES := liblibrary.so plugin.so waiting_plugin.so interposer.so stock_user.so
ifeq ($(shell uname -m),x86_64)
PROGRAMS += foreign-32
endif

all: $(addprefix $(OUT)/,$(PROGRAMS) $(LIBRARIES))

$(OUT)/%: %.c $(HEADERS) | $(OUT)
	$(CC) $(CFLAGS) $< $(HERE) -o $@

$(OUT)/%.so: %.c $(HEADERS) | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC $< -Wl,--as-needed -lrdmacm -o $@

# One has the older kind of hash table, which the preload must read too.
$(OUT)/interposer.so: CFLAGS += -Wl,--hash-style=sysv

$(OUT)/liblibrary.so $(OUT)/plugin.so: library.c $(HEADERS) | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC $< -o $@

$(OUT)/bypasses: bypasses.c $(OUT)/liblibrary.so $(HEADERS)
	$(CC) $(CFLAGS) $< -L$(OUT) -llibrary $(HERE) -o $@

$(OUT)/tools-address $(OUT)/tools-thread: $(OUT)/tools-%: tools.c $(HEADERS) | $(OUT)
	$(CC) $(CFLAGS) -fsanitize=$* $< -o $@

$(OUT)/tools-own-defaults: tools.c $(HEADERS) | $(OUT)
	$(CC) $(CFLAGS) -fsanitize=address -DOWN_ASAN_DEFAULTS $< -o $@

$(OUT)/foreign-musl: foreign.c | $(OUT)
	musl-gcc $(CFLAGS) $< -o $@

$(OUT)/foreign-32: foreign.c | $(OUT)
	$(CC) $(CFLAGS) -m32 $< -o $@

$(OUT):
	mkdir -p $@
