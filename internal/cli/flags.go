package cli

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// noArguments is cobra.NoArgs, but does not repeat what may be a secret.
func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes only flags, no arguments", cmd.Name())
	}
	return nil
}

// mayBeEmpty annotates a flag for which "" is a value like any other.
const mayBeEmpty = "may-be-empty"

func allowEmpty(cmd *cobra.Command, flag string) {
	cobra.CheckErr(cmd.Flags().SetAnnotation(flag, mayBeEmpty, []string{}))
}

// refuseEmptyFlags keeps an unset shell variable, as in --url "$BROKER", from
// passing for the flag's default.
func refuseEmptyFlags(cmd *cobra.Command) (err error) {
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if _, allowed := f.Annotations[mayBeEmpty]; !allowed && f.Value.String() == "" {
			err = usagef("--%s is empty; give it a value, or leave it out", f.Name)
		}
	})
	return err
}

// A positiveInt is a flag whose zero value means that it was not given.
type positiveInt int

func (n *positiveInt) Type() string   { return "N" }
func (n *positiveInt) String() string { return strconv.Itoa(int(*n)) }

func (n *positiveInt) Set(text string) error {
	value, err := strconv.Atoi(text)
	if err != nil || value < 1 {
		return errors.New("give a whole number from 1 up")
	}
	*n = positiveInt(value)
	return nil
}

// A positiveDuration is a flag whose zero value means that it was not given.
type positiveDuration time.Duration

func (d *positiveDuration) Type() string { return "DURATION" }

func (d *positiveDuration) String() string {
	if *d == 0 {
		return "0" // which help does not show as a default
	}
	return time.Duration(*d).String()
}

func (d *positiveDuration) Set(text string) error {
	value, err := time.ParseDuration(text)
	if err != nil || value <= 0 {
		return errors.New("give a time above zero with its unit, such as 500ms, 30s or 24h")
	}
	*d = positiveDuration(value)
	return nil
}

// completeFiles lets the shell offer file names for these flags.
func completeFiles(cmd *cobra.Command, names ...string) {
	for _, name := range names {
		cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)))
	}
}

// completeWords has the shell offer these values for a flag.
func completeWords(cmd *cobra.Command, flag string, words ...string) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)))
}
