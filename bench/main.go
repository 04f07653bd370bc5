// Bench measures Ferry beside its peers, with each broker in a process of its
// own, and prints Markdown tables. Run it with `make bench`; docs/benchmarks.md
// gives the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"runtime/pprof"
	"slices"
	"time"
)

type settings struct {
	scenarios, contenders *regexp.Regexp
	rounds                int
	duration              time.Duration
	chart, profile        string
}

func main() {
	log.SetFlags(0)
	if kind := os.Getenv(serveEnv); kind != "" {
		if err := serve(kind); err != nil {
			log.Fatal(err)
		}
		return
	}
	s := settings{scenarios: regexp.MustCompile("^target/"), contenders: regexp.MustCompile("")}
	flag.TextVar(s.scenarios, "run", s.scenarios, "the scenarios to run, as a `regexp`: ^target/ has the peers, ^wide/ the other workloads")
	flag.TextVar(s.contenders, "only", s.contenders, "the contenders to run, as a `regexp`")
	flag.IntVar(&s.rounds, "rounds", 5, "how often each contender runs, in turn with the others")
	flag.DurationVar(&s.duration, "time", 2*time.Second, "how long each run publishes")
	flag.StringVar(&s.chart, "chart", "", "draw the scenarios that have peers in this SVG `file`")
	flag.StringVar(&s.profile, "profile", "", "write CPU profiles to `prefix`.client and prefix.realm")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, s)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, s settings) error {
	chosen := slices.DeleteFunc(slices.Concat(targetScenarios(), wideScenarios()), func(sc scenario) bool {
		return !s.scenarios.MatchString(sc.name)
	})
	if len(chosen) == 0 || s.rounds < 1 {
		return fmt.Errorf("nothing to run: -run %q, -rounds %d", s.scenarios, s.rounds)
	}
	if s.profile != "" {
		stop, err := profileTo(s.profile + ".client")
		if err != nil {
			return err
		}
		defer stop()
	}
	env := &environment{duration: s.duration, profile: s.profile}
	defer env.close()

	var outcomes []outcome
	for _, sc := range chosen {
		sc.contenders = slices.DeleteFunc(sc.contenders, func(c contender) bool { return !s.contenders.MatchString(c.name) })
		o, err := sc.run(ctx, env, s.rounds)
		if err != nil {
			return err
		}
		o.print(os.Stdout)
		outcomes = append(outcomes, o)
	}
	if s.chart == "" {
		return nil
	}
	return os.WriteFile(s.chart, chart(outcomes), 0o644)
}

func profileTo(path string) (stop func(), err error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	return func() {
		pprof.StopCPUProfile()
		file.Close()
	}, pprof.StartCPUProfile(file)
}
