package cli

import (
	"bufio"
	"context"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// untouched checks that a queue holds just these bodies, as first attempts.
func (sh shell) untouched(queue, lines string) {
	sh.Helper()
	want := strings.Fields(lines)
	sh.holds(queue, messaging.QueueInfo{Messages: len(want)})
	var got []string
	for _, r := range records(sh, sh.ok("subscribe", "-q", queue, "--json", "-n", strconv.Itoa(len(want)))) {
		if got = append(got, r.Body); r.Attempt != 1 {
			sh.Errorf("message %q is on attempt %d", r.Body, r.Attempt)
		}
	}
	slices.Sort(got) // what was handed back may return out of order
	slices.Sort(want)
	if !slices.Equal(got, want) {
		sh.Errorf("the queue held %q, want %q", got, want)
	}
}

func TestCountLeavesTheRest(t *testing.T) {
	eachTransport(t, func(sh shell) {
		sh.feed(numbers(1, 50), "publish", "-q", "jobs").exits(ExitOK)
		sh.start("subscribe", "-q", "jobs", "-n", "10").exits(ExitOK).prints(numbers(1, 10))
		sh.untouched("jobs", numbers(11, 50))
	})
}

func TestTakingOneAtATimeMakesNoDeadLetter(t *testing.T) {
	eachTransport(t, func(sh shell) {
		const n = 25
		sh.feed(numbers(1, n), "publish", "-q", "jobs").exits(ExitOK)
		seen := map[string]bool{}
		for range n {
			seen[sh.ok("subscribe", "-q", "jobs", "-n", "1")] = true
		}
		if len(seen) != n {
			sh.Errorf("%d different messages, want %d", len(seen), n)
		}
		sh.holds("jobs", messaging.QueueInfo{})
	})
}

// A failingWriter takes so many writes, and fails the rest.
type failingWriter struct {
	left int
	err  error
}

func (w *failingWriter) Write(p []byte) (int, error) {
	if w.left--; w.left < 0 {
		return 0, w.err
	}
	return len(p), nil
}

func TestWhatIsNotWrittenStays(t *testing.T) {
	eachTransport(t, func(sh shell) {
		sh.feed(numbers(1, 20), "publish", "-q", "jobs").exits(ExitOK)
		j := sh.startIn(Env{Stdout: &failingWriter{3, syscall.EPIPE}}, "subscribe", "-q", "jobs", "--quiet").exits(ExitClosedPipe)
		if said := j.stderr.String(); said != "" {
			sh.Errorf("a closed pipe is no news, but it said %q", said)
		}
		sh.startIn(Env{Stdout: &failingWriter{0, errors.New("disk full")}}, "subscribe", "-q", "jobs", "--existing").
			exits(ExitFailure).says("cannot write the output: disk full")
		sh.untouched("jobs", numbers(4, 20))
	})
}

func TestSelectors(t *testing.T) {
	eachTransport(t, func(sh shell) {
		pattern := sh.subscribe("--topic", "weather/+", "-n", "2")
		from := sh.subscribe("--from", "oslo", "-n", "2")
		both := sh.subscribe("--topic", "weather/#", "--from", "oslo", "-n", "1")
		sh.ok("publish", "-t", "weather/rain", "a")
		sh.ok("publish", "-t", "news", "--name", "oslo", "b")
		sh.ok("publish", "-t", "weather/snow", "--name", "oslo", "c")
		pattern.exits(ExitOK).prints("a\nc\n")
		from.exits(ExitOK).prints("b\nc\n")
		both.exits(ExitOK).prints("c\n")
	})
}

func TestDurableAndGroupCollectBetweenRuns(t *testing.T) {
	eachTransport(t, func(sh shell) {
		durable, group := []string{"-t", "news", "--durable", "--name", "audit"}, []string{"-t", "news", "--group", "g"}
		first := sh.subscribe(durable...)
		sh.start("subscribe", "-t", "other", "--name", "audit").exits(ExitFailure).says("choose another --name")
		first.stop().exits(ExitOK)
		sh.subscribe(group...).stop().exits(ExitOK)
		sh.ok("publish", "-t", "news", "while away")
		sh.subscribe(append(durable, "-n", "1")...).exits(ExitOK).prints("while away\n")
		sh.subscribe(append(group, "-n", "1")...).exits(ExitOK).prints("while away\n")
	})
}

func TestExistingCreatesNothing(t *testing.T) {
	eachTransport(t, func(sh shell) {
		sh.start("subscribe", "-q", "theirs", "--existing").exits(ExitNotFound).says("theirs")
		sh.start("inspect", "theirs").exits(ExitNotFound)
	})
}

func TestAShortCountIsNoSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, _ := onMemory(t)
		sh.ok("publish", "-q", "jobs", "a")
		sh.start("subscribe", "-q", "jobs", "-n", "2", "--idle", "1s").exits(ExitFailure).prints("a\n").says("only 1 of 2 messages")
		sh.subscribe("-q", "jobs", "-n", "2").stop().exits(ExitInterrupted).says("interrupted after 0 of 2 messages")
	})
}

func TestASlowReaderAndAnOutageAreNotIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh, broker := onMemory(t)
		sh.feed("a\nb\n", "publish", "-q", "jobs").exits(ExitOK)
		output, stdout := io.Pipe()
		j := sh.startIn(Env{Stdout: stdout}, "subscribe", "-q", "jobs", "--idle", "1s")
		for lines := bufio.NewScanner(output); lines.Text() != "b"; lines.Scan() {
			time.Sleep(10 * time.Second)
		}
		synctest.Wait()
		broker.Down()
		time.Sleep(10 * time.Second)
		broker.Restore()
		j.exits(ExitOK).says("warning: disconnected", "connected again")
	})
}

func TestATerminalGetsOnlyText(t *testing.T) {
	const hostile = "é\x1b[2J\u009b\u202e\x7f\r"
	const escaped = `é\x1b[2J\u009b\u202e\x7f\r`
	sh, _ := onMemory(t)
	terminal := Env{StdoutTerminal: true, StderrTerminal: true}
	sh.ok("publish", "-q", "jobs", "--key", hostile, "-H", "h="+hostile+"\n", hostile+"\xff\n\tnext")
	j := sh.startIn(terminal, "subscribe", "-q", "jobs", "-n", "1").exits(ExitOK)
	_, got, _ := strings.Cut(j.stdout.String(), " attempt=")
	if want := `1 key="` + escaped + "\"\n  h: " + escaped + "\\n\n  | " + escaped + "\\xff\n  | \tnext\n"; got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}

	sh.ok("publish", "-q", "jobs", hostile+"\U000e0041")
	line := sh.startIn(terminal, "subscribe", "-q", "jobs", "-n", "1", "--json").exits(ExitOK).stdout.String()
	if escape(strings.TrimSuffix(line, "\n"))+"\n" != line || records(t, line)[0].Body != hostile+"\U000e0041" {
		t.Errorf("got %q", line)
	}

	sh.handle("echo", func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		return messaging.Ack, d.Reply(ctx, d.Message)
	})
	sh.startIn(terminal, "call", "-q", "echo", hostile).exits(ExitOK).prints(escaped + "\n")
	sh.start("publish", "-q", "jobs", "--file", hostile).exits(ExitUsage).says(escaped)
}
