# Builds $(OUT)/NAME and $(OUT)/NAME-fixed for every program. README.md lists them.
OUT ?= ../../target/zoo
GO ?= go
RUSTC ?= rustc

PROGRAMS := $(basename $(filter-out lib%,$(wildcard *.c *.cpp *.rs *.go)))
WARNINGS := -Wall -Wextra -Werror
PIE := -fPIE -pie
NO_PIE := -fno-PIE -no-pie

# How each program is built. For Go, NAME.link holds the linker's flags.
deadline.flags := -O2 -g $(PIE)
flusher.flags := -O2 -static
intern.flags := -O2 $(PIE)
libintern.flags := -O2 -fPIC -shared
ledger.flags := -O0 -g $(PIE)
routes.flags := -O2 -s $(PIE)
seats.flags := -O0 $(NO_PIE)

dispatch.flags := -O0 $(PIE)
listener.flags := -O0 -g $(NO_PIE)
mailbox.flags := -O2 -s $(NO_PIE)
replicas.flags := -O2 -s -static
transfer.flags := -O2 -g $(PIE)

oneshot.flags := -C opt-level=3 -g
quotes.flags := -C opt-level=3 -C strip=symbols
shards.flags := -C opt-level=3
stock.flags := -C opt-level=0 -g
upload.flags := -C opt-level=0 -C target-feature=+crt-static

batcher.flags := -buildmode=pie
gather.flags := -gcflags='-N -l'
registry.link := -s -w

BUILD_C = $(CC) -std=gnu11 $(WARNINGS) -pthread $($(basename $<).flags) -o $@ $<
BUILD_CPP = $(CXX) -std=c++17 $(WARNINGS) -pthread $($*.flags) -o $@ $<
BUILD_RUST = MAKEFLAGS= $(RUSTC) --edition 2024 -D warnings $($*.flags) -o $@ $<
BUILD_GO = CGO_ENABLED=0 $(GO) build $($*.flags) -o $@

.PHONY: all lint
all: $(PROGRAMS:%=$(OUT)/%) $(PROGRAMS:%=$(OUT)/%-fixed) $(OUT)/Sessions.class

lint:
	rustfmt --edition 2024 --check *.rs
	differences=$$("$$($(GO) env GOROOT)/bin/gofmt" -d *.go) && test -z "$$differences" \
		|| { echo "$$differences"; exit 1; }
	for program in *.go; do CGO_ENABLED=0 $(GO) vet $$program || exit; done

$(OUT):
	mkdir -p $@

$(OUT)/%: %.c Makefile | $(OUT)
	$(BUILD_C)
$(OUT)/%-fixed: %.c Makefile | $(OUT)
	$(BUILD_C) -DFIXED

$(OUT)/%: %.cpp Makefile | $(OUT)
	$(BUILD_CPP)
$(OUT)/%-fixed: %.cpp Makefile | $(OUT)
	$(BUILD_CPP) -DFIXED

$(OUT)/%: %.rs Makefile | $(OUT)
	$(BUILD_RUST)
$(OUT)/%-fixed: %.rs Makefile | $(OUT)
	$(BUILD_RUST) --cfg fixed

$(OUT)/%: %.go Makefile | $(OUT)
	$(BUILD_GO) -ldflags='$($*.link)' $<
	@touch $@
$(OUT)/%-fixed: %.go Makefile | $(OUT)
	$(BUILD_GO) -ldflags='$($*.link) -X main.fixed=yes' $<
	@touch $@

$(OUT)/Sessions.class: sessions.java Makefile | $(OUT)
	javac -Xlint:all -Werror -d $(OUT) $<

$(OUT)/libintern.so: libintern.c Makefile | $(OUT)
	$(BUILD_C)
$(OUT)/libintern-fixed.so: libintern.c Makefile | $(OUT)
	$(BUILD_C) -DFIXED
$(OUT)/intern $(OUT)/intern-fixed: $(OUT)/%: intern.c $(OUT)/lib%.so
	$(BUILD_C) -L$(OUT) -l$* -Wl,-rpath,'$$ORIGIN'
