//go:build unix

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/internal/brokertest"
	"github.com/ferrymq/ferry/internal/cli"
	"github.com/ferrymq/ferry/internal/faultnet"
)

// TestMain makes the test binary the command, for the tests to start.
func TestMain(m *testing.M) {
	if os.Getenv("FERRY_TEST_MAIN") != "" {
		main()
	}
	m.Run()
}

// A process is the command, with pipes for all three streams.
type process struct {
	*exec.Cmd
	t              *testing.T
	stdin          io.WriteCloser
	stdout, stderr io.ReadCloser
}

func start(t *testing.T, url string, args ...string) process {
	return startUnder(t, url, must(os.Executable()), args...)
}

// startUnder starts a program, for which this test's executable is the command.
func startUnder(t *testing.T, url, program string, args ...string) process {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	p := process{Cmd: exec.CommandContext(ctx, program, args...), t: t}
	p.Env = append(os.Environ(), "FERRY_TEST_MAIN=1", "FERRY_URL="+url, "GORACE=atexit_sleep_ms=0")
	p.Dir = t.TempDir()
	p.stdin, p.stdout, p.stderr = must(p.StdinPipe()), must(p.StdoutPipe()), must(p.StderrPipe())
	if err := p.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cancel()
		_ = p.Wait() // the test has checked how it ended, or failed
	})
	return p
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// awaitLine reads up to the first line that holds text, and not a byte beyond.
func (p process) awaitLine(r io.Reader, text string) string {
	p.t.Helper()
	for line, b := "", make([]byte, 1); ; {
		if _, err := r.Read(b); err != nil {
			p.t.Fatalf("%q: %v before %q; it said:\n%s", p.Args[1:], err, text, must(io.ReadAll(p.stderr)))
		}
		switch {
		case b[0] != '\n':
			line += string(b)
		case strings.Contains(line, text):
			return line
		default:
			line = ""
		}
	}
}

func (p process) signal(s os.Signal) {
	if err := p.Process.Signal(s); err != nil {
		p.t.Fatal(err)
	}
}

// exits returns what is left of standard output.
func (p process) exits(code int) string {
	p.t.Helper()
	printed, _ := io.ReadAll(p.stdout) // the test may have closed it
	said := must(io.ReadAll(p.stderr))
	if err := p.Wait(); p.ProcessState.ExitCode() != code {
		p.t.Fatalf("%q: %v, want exit code %d; it said:\n%s", p.Args[1:], err, code, said)
	}
	return string(printed)
}

func publishNumbers(t *testing.T, url string, n int) {
	p := start(t, url, "publish", "--queue", "jobs")
	w := bufio.NewWriter(p.stdin)
	for i := range n {
		fmt.Fprintln(w, i)
	}
	w.Flush()
	p.stdin.Close()
	p.exits(cli.ExitOK)
}

func onBrokers(t *testing.T, test func(t *testing.T, url string)) {
	t.Parallel()
	t.Run("realm", func(t *testing.T) { test(t, brokertest.Realm(t)) })
	t.Run("rabbitmq", func(t *testing.T) { test(t, brokertest.RabbitMQ(t)) })
}

// checkOnceEach checks that lines has the numbers below n, each one time.
func checkOnceEach(t *testing.T, lines string, n int) {
	t.Helper()
	seen := map[string]int{}
	for line := range strings.FieldsSeq(lines) {
		seen[line]++
	}
	for i := range n {
		if times := seen[fmt.Sprint(i)]; times != 1 {
			t.Fatalf("message %d came %d times", i, times)
		}
	}
}

func TestServeDrainsOnSIGTERM(t *testing.T) {
	t.Parallel()
	data := t.TempDir()
	serve := func() (process, string) {
		p := start(t, "", "serve", "--listen", "127.0.0.1:0", "--data", data)
		return p, strings.TrimPrefix(p.awaitLine(p.stdout, "listening on "), "listening on ")
	}
	server, url := serve()
	publishNumbers(t, url, 100)
	subscriber := start(t, url, "subscribe", "--topic", "#")
	subscriber.awaitLine(subscriber.stderr, "subscribed")
	server.signal(syscall.SIGTERM)
	server.exits(cli.ExitOK)
	subscriber.awaitLine(subscriber.stderr, "disconnected")
	subscriber.signal(os.Interrupt)
	subscriber.exits(cli.ExitOK)

	server, url = serve()
	checkOnceEach(t, start(t, url, "subscribe", "--queue", "jobs", "--count", "100").exits(cli.ExitOK), 100)
	server.signal(os.Interrupt)
	server.exits(cli.ExitOK)
}

func TestInterruptLosesAndRepeatsNothing(t *testing.T) {
	onBrokers(t, func(t *testing.T, url string) {
		const n = 2000
		publishNumbers(t, url, n)
		p := start(t, url, "subscribe", "--queue", "jobs")
		got := p.awaitLine(p.stdout, "") + "\n"
		p.signal(os.Interrupt)
		got += p.exits(cli.ExitOK)
		if left := n - strings.Count(got, "\n"); left > 0 {
			got += start(t, url, "subscribe", "--queue", "jobs", "--count", fmt.Sprint(left)).exits(cli.ExitOK)
		}
		checkOnceEach(t, got, n)
	})
}

func TestClosedPipeLosesNothing(t *testing.T) {
	onBrokers(t, func(t *testing.T, url string) {
		const n = 300
		p := start(t, url, "subscribe", "--queue", "jobs")
		var head []string
		done := make(chan struct{})
		go func() { // as head -3 does, where the command can see what has been read
			defer close(done)
			defer p.stdout.Close()
			for lines := bufio.NewScanner(iotest.OneByteReader(p.stdout)); runtime.GOOS == "linux" && len(head) < 3 && lines.Scan(); {
				head = append(head, lines.Text())
			}
		}()
		publishNumbers(t, url, n)
		<-done
		p.exits(cli.ExitClosedPipe)
		rest := start(t, url, "subscribe", "--queue", "jobs", "--count", fmt.Sprint(n-len(head)), "--idle", "10s").exits(cli.ExitOK)
		checkOnceEach(t, rest+strings.Join(head, "\n"), n)
	})
}

// wantLeft checks that the queue still has the numbers from taken up to n, and no others.
func wantLeft(t *testing.T, url string, taken, n int) {
	t.Helper()
	lines := start(t, url, "subscribe", "--queue", "jobs", "--count", fmt.Sprint(n-taken), "--idle", "10s").exits(cli.ExitOK)
	for i := range taken {
		lines += fmt.Sprintln(i)
	}
	checkOnceEach(t, lines, n)
}

func TestSlowReaderLosesNothing(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells a writer what has been read")
	}
	t.Parallel()
	const n = 50
	t.Run("in a pipeline", func(t *testing.T) {
		t.Parallel()
		url := brokertest.Realm(t)
		publishNumbers(t, url, n)
		p := startUnder(t, url, "sh", "-c", `"$0" subscribe --queue jobs --count 40 | (head -1; sleep 1; head -2)`, must(os.Executable()))
		if got := p.exits(0); got != "0\n1\n2\n" {
			t.Fatalf("head got %q", got)
		}
		wantLeft(t, url, 3, n)
	})
	t.Run("that its shell is slow to start", func(t *testing.T) {
		t.Parallel()
		url := brokertest.Realm(t)
		p := start(t, url, "subscribe", "--queue", "jobs", "--count", "40")
		p.awaitLine(p.stderr, "subscribed")
		var got strings.Builder
		reader := exec.CommandContext(t.Context(), "sh", "-c", "head -1; sleep 1; head -2")
		reader.Stdin, reader.Stdout = p.stdout, &got
		if err := errors.Join(reader.Start(), p.stdout.Close()); err != nil {
			t.Fatal(err)
		}
		publishNumbers(t, url, n)
		if err := reader.Wait(); err != nil || got.String() != "0\n1\n2\n" {
			t.Fatalf("head got %q, %v", &got, err)
		}
		p.exits(cli.ExitClosedPipe)
		wantLeft(t, url, 3, n)
	})
	t.Run("that started the command", func(t *testing.T) {
		t.Parallel()
		url := brokertest.Realm(t)
		publishNumbers(t, url, n)
		p := start(t, url, "subscribe", "--queue", "jobs")
		p.awaitLine(p.stdout, "0")
		time.Sleep(time.Second) // long enough for the rest to be written ahead
		p.awaitLine(p.stdout, "2")
		p.stdout.Close()
		p.exits(cli.ExitClosedPipe)
		wantLeft(t, url, 3, n)
	})
	t.Run("that leaves while the queue is empty", func(t *testing.T) {
		t.Parallel()
		p := start(t, brokertest.Realm(t), "subscribe", "--queue", "jobs")
		p.awaitLine(p.stderr, "subscribed")
		p.stdout.Close()
		p.exits(cli.ExitClosedPipe)
	})
}

func TestAReaderMayWaitForTheExit(t *testing.T) {
	t.Parallel()
	url := brokertest.Realm(t)
	publishNumbers(t, url, 500)
	p := start(t, url, "subscribe", "--queue", "jobs", "--count", "500")
	must(io.ReadAll(p.stderr))
	checkOnceEach(t, p.exits(cli.ExitOK), 500)
}

func TestSecondInterruptExitsAtOnce(t *testing.T) {
	t.Parallel()
	proxy := faultnet.Start(t, strings.TrimPrefix(brokertest.Realm(t), "realm://"))
	p := start(t, "realm://"+proxy.Addr(), "publish", "--queue", "jobs", "--timeout", "1h")
	fmt.Fprintln(p.stdin, "confirmed")
	p.awaitLine(p.stderr, "created queue")
	proxy.Down()
	p.awaitLine(p.stderr, "disconnected")
	// More than a pipe holds, so that the command has read some of it.
	must(io.WriteString(p.stdin, strings.Repeat(strings.Repeat("x", 1023)+"\n", 256)))
	p.signal(os.Interrupt)
	p.awaitLine(p.stderr, "interrupt again")
	p.signal(os.Interrupt)
	p.exits(cli.ExitInterrupted)
}

func TestAnEchoOfTheFirstSignalIsNotTheSecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signals := make(chan os.Signal, 1)
		ctx, drain := context.WithCancel(t.Context())
		ended, end := context.WithCancel(t.Context())
		go func() {
			awaitSecondSignal(signals, drain)
			end()
		}()
		for i, after := range []time.Duration{0, echoWithin / 2, echoWithin} {
			time.Sleep(after)
			signals <- os.Interrupt
			if synctest.Wait(); ctx.Err() == nil || (ended.Err() != nil) != (i == 2) {
				t.Fatalf("after signal %d: draining is %v, and ended is %v", i+1, ctx.Err(), ended.Err())
			}
		}
	})
}
