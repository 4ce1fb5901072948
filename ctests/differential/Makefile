# Builds the differential tester into target/ctests. It links nothing of rsock's.
OUT := ../../target/ctests
CFLAGS := -std=gnu11 -O2 -g -Wall -Wextra -Wshadow -Werror -D_GNU_SOURCE -D_FORTIFY_SOURCE=2

$(OUT)/differential: $(wildcard *.c *.h) ../unseen_call.h
	mkdir -p $(OUT)
	$(CC) $(CFLAGS) $(filter %.c,$^) -o $@
