package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"
)

// A scenario is one workload, with those who run it.
type scenario struct {
	name       string
	contenders []contender
	targets    []target
}

// A contender is one library, with one set of settings, on one broker.
type contender struct {
	name   string
	broker broker
	trial  trial
}

// A trial is one run on an empty broker.
type trial func(ctx context.Context, url string, duration time.Duration) (result, error)

// A target is a ratio that Ferry aims for, to whichever rival has the highest
// throughput in the same round.
type target struct {
	of      string
	against []string
	cpu     bool // compare client CPU a message, which must be at most ratio
	ratio   float64
}

// An outcome is a scenario's results, by contender and then by round.
type outcome struct {
	scenario
	results map[string][]result
}

const trialLimit = 10 * time.Minute

// run gives the contenders turns, each round starting with the next of them, so
// that the machine's drift falls on all alike.
func (s scenario) run(ctx context.Context, env *environment, rounds int) (outcome, error) {
	o := outcome{scenario: s, results: map[string][]result{}}
	for round := range rounds {
		for i := range s.contenders {
			c := s.contenders[(i+round)%len(s.contenders)]
			r, err := c.run(ctx, env)
			if err != nil {
				return o, fmt.Errorf("%s, %s: %w", s.name, c.name, err)
			}
			o.results[c.name] = append(o.results[c.name], r)
		}
	}
	return o, nil
}

func (c contender) run(ctx context.Context, env *environment) (result, error) {
	url, stop, err := env.open(c.broker)
	if err != nil {
		return result{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, trialLimit)
	defer cancel()
	r, err := c.trial(ctx, url, env.duration)
	return r, errors.Join(err, stop())
}

// ratios returns the target's ratio in each round, or none if one of its
// contenders did not run.
func (o outcome) ratios(t target) []float64 {
	var ratios []float64
	for round, ours := range o.results[t.of] {
		var best result
		for _, rival := range t.against {
			if len(o.results[rival]) == 0 {
				return nil
			}
			if r := o.results[rival][round]; r.rate > best.rate {
				best = r
			}
		}
		if t.cpu {
			ratios = append(ratios, ours.cpu/best.cpu)
		} else {
			ratios = append(ratios, ours.rate/best.rate)
		}
	}
	return ratios
}

// medianOf is a contender's median of one figure.
func (o outcome) medianOf(name string, figure func(result) float64) float64 {
	var values []float64
	for _, r := range o.results[name] {
		values = append(values, figure(r))
	}
	return quantile(values, 0.5)
}

// quantile sorts values, and is 0 if there are none.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[int(math.Ceil(q*float64(len(values))))-1]
}
