// Package examples_test runs each example program as a user would.
package examples_test

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/brokertest"
)

var programs = []struct {
	name           string
	needsExchanges bool
	want           string
}{
	{name: "hello", want: "greetings/en: hello\n"},
	{name: "quickstart", want: `Topics: subscribed to sensors/+/temperature
  sensors/kitchen/temperature = 21.5
  sensors/garden/temperature = 8.0
Work queue: each job gets 2 attempts
  easy job done on attempt 1
  flaky job failed on attempt 1
  flaky job done on attempt 2
  broken job failed on attempt 1
  broken job failed on attempt 2
  dead letter: broken job, after 2 attempts: out of paper
RPC: shout("all aboard") = "ALL ABOARD"
`},
	{name: "workqueue", want: `north was billed [100 200 300]
south was billed [250]
dead letter {"customer":"south","cents":-5}: the amount is not positive
`},
	{name: "rpc", want: `1 / 4 = 0.25
1 / 0 failed with code zero_divisor
nobody serves example/math/typo
`},
	{name: "weather", want: `station online: false
station online: true
weather/harbour/temperature is 17.5
the dashboard is away
station online: true
weather/hill/temperature is 11
station online: false
`},
	{name: "existing", needsExchanges: true, want: `nothing is bound to orders.new
example.shop with key users.visit: /pricing
`},
}

func TestProgramsPrintTheSameOnEveryTransport(t *testing.T) {
	bin := t.TempDir()
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-o", bin, "./...").CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	for _, program := range programs {
		t.Run(program.name, func(t *testing.T) {
			t.Parallel()
			// Reading the source makes the test cache notice when it changes.
			if _, err := os.ReadFile(filepath.Join(program.name, "main.go")); err != nil {
				t.Fatal(err)
			}
			check := func(t *testing.T, url string) {
				for range 2 { // the first run must leave nothing that changes the second
					if got := output(t, filepath.Join(bin, program.name), url); got != program.want {
						t.Fatalf("printed:\n%s\nwant:\n%s", got, program.want)
					}
				}
			}
			if program.needsExchanges {
				t.Run("memory", func(t *testing.T) { check(t, brokertest.Memory(t)) })
				t.Run("rabbitmq", func(t *testing.T) { check(t, brokertest.RabbitMQ(t)) })
			} else {
				brokertest.Each(t, check)
			}
			t.Run("no URL", func(t *testing.T) { check(t, "") })
		})
	}
}

func output(t *testing.T, program, url string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stderr = append(os.Environ(), "FERRY_URL="+url), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s%s", err, out, &stderr)
	}
	return string(out)
}
